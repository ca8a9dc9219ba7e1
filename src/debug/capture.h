/* A pcap file of Ethernet frames. Each record is one append, so processes can share the file. */
#pragma once

#include "base/settings.h"
#include "wire/frame.h"

/* Opens a file for appending, and gives an empty one its header. Returns it, or logs why not. */
int capture_open(const char *path, enum link_layer layer);

/* The same, but a capture that no process has open is emptied: an earlier program left it. */
int capture_open_afresh(const char *path, enum link_layer layer);

/* These keep errno. A write that fails is logged once. */
void capture_frame(int capture, const uint8_t *frame, size_t size);

/* Records a single packet as it would travel on `path`; if damaged, with a wrong ICRC. */
void capture_packet(int capture, const struct wire_path *path, const struct wire_packet *packet,
                    const struct iovec *pieces, unsigned piece_count, bool is_damaged);
