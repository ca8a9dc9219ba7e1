/* Text for a POSIX shell. */
#pragma once

#include <stdio.h>

/* Writes it as one word, in which nothing is expanded. */
static inline void shell_quote(FILE *stream, const char *text)
{
    fputc('\'', stream);
    for (; *text; text++) {
        if (*text == '\'')
            fputs("'\\''", stream);
        else
            fputc(*text, stream);
    }
    fputc('\'', stream);
}
