/*
 * The board, where processes under --strict or --replay show each other requests (layout.h). Its
 * entries are hints: a reader that meets one which is being rewritten passes it over.
 */
#pragma once

#include "fabric/fabric.h"

/* NULL if that fails. */
struct board *board_map(const struct fabric *fabric);

/* These do nothing, and find nothing, on a board that is NULL. */

void board_show(struct board *board, const struct shown_request *request);

/* Whether any request may still be waiting. Most calls cost one load. */
bool board_is_busy(struct board *board);

/* Copies the next request that waits at `now`, from a cursor of 0. Its frames are left out. */
bool board_next(const struct board *board, unsigned *cursor, uint64_t now,
                struct shown_request *request);

/* The call site of the request that board_next() has just given. Returns `copy`. */
const struct frames *board_frames_at(const struct board *board, unsigned cursor,
                                     struct frames *copy);

/* That of the latest request that a QP has shown, or NULL. */
const struct frames *board_frames_of(const struct board *board, uint32_t qpn, struct frames *copy);
