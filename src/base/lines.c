#include "base/lines.h"

#include "base/numbers.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define SPACES " \t"

#define COMPLAIN(...) (snprintf(problem, LINES_PROBLEM_SIZE, __VA_ARGS__), false)

char *line_word(char **line, const char *separators)
{
    char *word = *line + strspn(*line, SPACES), *end = word;

    while (*end && !strchr(SPACES, *end) && !strchr(separators, *end))
        end++;
    *line = end + strspn(end, SPACES);
    if (**line && strchr(separators, **line))
        *line += 1 + strspn(*line + 1, SPACES);
    *end = '\0';
    return word;
}

static char *trim(char *line)
{
    size_t length = 0;

    line += strspn(line, SPACES);
    while (line[length] && !(line[length] == '#' && (!length || strchr(SPACES, line[length - 1]))))
        length++;
    while (length && strchr(SPACES, line[length - 1]))
        length--;
    line[length] = '\0';
    return line;
}

bool line_reads_back(const char *line)
{
    char copy[LINES_MAX_LENGTH + 1];

    snprintf(copy, sizeof(copy), "%s", line);
    return !strpbrk(line, "\r\n") && strcmp(trim(copy), line) == 0;
}

static bool is_our_heading(const struct line_format *format, char *line)
{
    uint64_t version;

    line_word(&line, "");
    return strcasecmp(line_word(&line, ""), format->name) == 0 && parse_integer(line, &version) &&
           version && version <= format->version;
}

bool lines_parse(const struct line_format *format, const char *text, size_t size, void *into,
                 char problem[LINES_PROBLEM_SIZE])
{
    const char *end = text + size;
    char copy[LINES_MAX_LENGTH + 1], shown[64];

    if (memchr(text, 0, size))
        return COMPLAIN("it is not plain text: save it as UTF-8");
    if (size >= 3 && memcmp(text, "\xef\xbb\xbf", 3) == 0)
        text += 3;
    for (unsigned number = 1; text < end; number++) {
        size_t length = 0;

        while (text + length < end && text[length] != '\n' && text[length] != '\r')
            length++;
        if (length > LINES_MAX_LENGTH)
            return COMPLAIN("line %u is longer than %d characters", number, LINES_MAX_LENGTH);
        memcpy(copy, text, length);
        copy[length] = '\0';
        text += length;
        text += text < end ? 1 + (end - text > 1 && text[0] == '\r' && text[1] == '\n') : 0;

        char *line = trim(copy);
        bool is_heading =
            strncasecmp(line, "softhca", 7) == 0 && line[7] && strchr(SPACES, line[7]);

        snprintf(shown, sizeof(shown), "%.60s", line);
        if (is_heading && !is_our_heading(format, line))
            return COMPLAIN("line %u is '%s': expected 'softhca %s %u'", number, shown,
                            format->name, format->version);

        const char *expected = *line && !is_heading ? format->take(into, line) : NULL;

        if (expected)
            return COMPLAIN("line %u is '%s': expected %s", number, shown, expected);
    }
    return true;
}

bool lines_read(const struct line_format *format, const char *path, void *into,
                char problem[LINES_PROBLEM_SIZE])
{
    char *text = malloc(LINES_MAX_FILE + 1);
    FILE *file = text ? fopen(path, "re") : NULL;
    size_t size = file ? fread(text, 1, LINES_MAX_FILE + 1, file) : 0;
    bool is_good = !file || ferror(file)   ? COMPLAIN("%s", strerror(errno))
                   : size > LINES_MAX_FILE ? COMPLAIN("it is larger than 1 MiB")
                                           : lines_parse(format, text, size, into, problem);

    if (file)
        fclose(file);
    free(text);
    return is_good;
}
