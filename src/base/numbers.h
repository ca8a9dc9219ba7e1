/* Numbers in settings. Unlike libc's, these readers take no sign or space, and know no locale. */
#pragma once

#include "base/util.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>

static inline bool is_digit(char character)
{
    return character >= '0' && character <= '9';
}

/* Reads all of `text`, in decimal or after 0x in hexadecimal. */
static inline bool parse_integer(const char *text, uint64_t *number)
{
    int saved_errno = errno;
    char *end;

    errno = 0;
    *number = strtoull(text, &end, strncmp(text, "0x", 2) == 0 ? 16 : 10);

    bool is_good = is_digit(text[0]) && !*end && !errno;

    errno = saved_errno;
    return is_good;
}

/* Reads digits with at most one point among them. Returns what follows, or NULL. */
static inline const char *parse_decimal(const char *text, double *number)
{
    double divisor = 1;

    if (!is_digit(text[*text == '.']))
        return NULL;
    for (*number = 0; is_digit(*text); text++)
        *number = *number * 10 + (*text - '0');
    if (*text == '.') {
        for (text++; is_digit(*text); text++) {
            *number = *number * 10 + (*text - '0');
            divisor *= 10;
        }
    }
    *number /= divisor;
    return text;
}
