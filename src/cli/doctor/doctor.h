/* softhca doctor: what this machine allows, and whether a program can be served. */
#pragma once

#include "cli/cli.h"

/* A note is of something that works less well than it could. A problem gives the status 1. */
enum verdict { VERDICT_OK, VERDICT_NOTE, VERDICT_PROBLEM };

/* Prints one line. Unless all is well, the text says what to do. */
void diagnose(enum verdict verdict, const char *subject, const char *format, ...) PRINTF_LIKE(3, 4);

/* These come after the library has been put into LD_PRELOAD. */
void examine_machine(const struct settings *settings);
void examine_program(const char *name);
