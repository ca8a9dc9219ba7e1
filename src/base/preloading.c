#include "base/preloading.h"

#include <string.h>

#define entries_for_each(entry, length, list)                                                      \
    for ((entry) = (list); ((entry) += strspn(entry, PRELOAD_SEPARATORS),                          \
                            (length) = strcspn(entry, PRELOAD_SEPARATORS));                        \
         (entry) += (length))

static bool file_starts_with(const char *entry, size_t length, const char *name, bool is_whole)
{
    const char *slash = memrchr(entry, '/', length), *file = slash ? slash + 1 : entry;
    size_t file_length = entry + length - file;

    return (is_whole ? file_length == strlen(name) : file_length >= strlen(name)) &&
           memcmp(file, name, strlen(name)) == 0;
}

const char *preload_list_find(const char *list, size_t *length)
{
    const char *entry;

    entries_for_each (entry, *length, list)
        if (file_starts_with(entry, *length, PRELOAD_LIBRARY, true))
            return entry;
    return NULL;
}

static char *copy_entries(char *out, const char *list, bool of_tcmalloc)
{
    const char *entry;
    size_t length;

    entries_for_each (entry, length, list) {
        if (!file_starts_with(entry, length, PRELOAD_LIBRARY, true) &&
            file_starts_with(entry, length, "libtcmalloc", false) == of_tcmalloc) {
            out = mempcpy(out, entry, length);
            *out++ = ':';
        }
    }
    return out;
}

/*
 * Our library goes after the others, since a sanitizer's runtime must be first. But it goes before
 * tcmalloc, whose munmap() goes straight to the kernel. It replaces that of an outer `softhca run`.
 */
void preload_list_add(char *out, const char *list, const char *library)
{
    out = stpcpy(copy_entries(out, list, false), library);
    *out++ = ':';
    copy_entries(out, list, true)[-1] = '\0';
}
