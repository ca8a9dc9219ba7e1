/* For a program that holds several cases, and runs the one that its argument names. */
#pragma once

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

struct named_case {
    const char *name;
    void (*run)(void);
};

#define CASE(name)                                                                                 \
    {                                                                                              \
#name, name                                                                                \
    }

/* `cases` ends with an empty entry. */
static inline void run_named_case(int argc, char **argv, const struct named_case *cases)
{
    for (; argc == 2 && cases->name; cases++) {
        if (strcmp(argv[1], cases->name) == 0) {
            cases->run();
            return;
        }
    }
    fprintf(stderr, "usage: %s CASE\n", argv[0]);
    exit(2);
}
