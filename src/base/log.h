/* Lines on standard error. Logging keeps errno, takes no lock and allocates nothing. */
#pragma once

#include "base/util.h"

enum log_level { LOG_QUIET, LOG_ERRORS, LOG_CALLS, LOG_PACKETS };

extern enum log_level log_level;

/* Writes "softhca: ", the text and a newline in one write, whatever the level. */
RARE void log_line(const char *format, ...) PRINTF_LIKE(1, 2);

/* The same, but limited in rate, so that a failing loop cannot flood the terminal. */
RARE void log_limited(const char *format, ...) PRINTF_LIKE(1, 2);

/* Writes whole lines, with no prefix. */
void log_as_it_is(const char *text, size_t length);

/*
 * Makes the present standard error the log's file. Lines go only to that file, or else to the one
 * that the process started with.
 */
void log_follow_stderr(void);

#define log_enabled(level) unlikely(log_level >= (level))

/* The arguments are evaluated only if the line is wanted. */
#define log_error(...)  (log_enabled(LOG_ERRORS) ? log_limited(__VA_ARGS__) : (void)0)
#define log_call(...)   (log_enabled(LOG_CALLS) ? log_line(__VA_ARGS__) : (void)0)
#define log_packet(...) (log_enabled(LOG_PACKETS) ? log_line(__VA_ARGS__) : (void)0)
