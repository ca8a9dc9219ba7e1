#include "cli/doctor/doctor.h"

#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>

static const char help[] =
    "Usage: softhca doctor [OPTION...] [PROGRAM]\n"
    "Say what this machine allows, and whether PROGRAM can be served. It does not run PROGRAM.\n"
    "The status is 1 if there is a problem.\n";

static bool has_problem;

void diagnose(enum verdict verdict, const char *subject, const char *format, ...)
{
    va_list arguments;

    has_problem |= verdict == VERDICT_PROBLEM;
    printf("%-8s %s: ", (const char *[]){"ok", "note", "problem"}[verdict], subject);
    va_start(arguments, format);
    vprintf(format, arguments);
    va_end(arguments);
    putchar('\n');
    fflush(stdout); /* so that the library's own messages stand beside their subject */
}

int doctor_main(int argc, char **argv)
{
    int program = take_settings(argc, argv, help, NULL);
    struct settings settings;

    if (program + 1 < argc)
        refuse_argument(argv[0], argv[program + 1]);
    load_settings(&settings);
    unsetenv("SOFTHCA_PCAP"); /* looking must leave the user's files alone */
    preload_library();
    examine_machine(&settings);
    if (program < argc)
        examine_program(argv[program]);
    return has_problem;
}
