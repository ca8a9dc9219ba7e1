/* Reading the files that users keep and edit: settings, suppressions and replays. */
#pragma once

#include "base/util.h"

#define LINES_MAX_FILE     (1U << 20)
#define LINES_MAX_LENGTH   1024
#define LINES_PROBLEM_SIZE 320

/*
 * The first line may be "softhca FORMAT VERSION". Blank lines, comments from a # at the start of a
 * word, a byte order mark, CRs and surrounding spaces do not count.
 */
struct line_format {
    const char *name;
    unsigned version;
    /* May change the line. Returns NULL, or what it should have been. */
    const char *(*take)(void *into, char *line);
};

/* These return false, and say where and why, if the text is bad. */
bool lines_parse(const struct line_format *format, const char *text, size_t size, void *into,
                 char problem[LINES_PROBLEM_SIZE]);
bool lines_read(const struct line_format *format, const char *path, void *into,
                char problem[LINES_PROBLEM_SIZE]);

/* Takes the next word off a line, which spaces or `separators` end. Empty at the line's end. */
char *line_word(char **line, const char *separators);

/* Whether a line that is written to such a file would be taken just as it is. */
bool line_reads_back(const char *line);
