#include "debug/symbols.h"

#include "base/descriptor.h"

#include <fcntl.h>
#include <link.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

#ifdef HAS_LIBBACKTRACE
#include <backtrace.h>
#endif

enum { SHOWN_PLACES = 4 };

static void add_place(struct places *places, struct place place)
{
    if (places->count < MAX_PLACES && !strstr(place.file, "/infiniband/verbs.h") &&
        !strstr(place.file, "/rdma/rdma_verbs.h"))
        places->list[places->count++] = place;
}

#ifdef HAS_LIBBACKTRACE

enum { MAX_FOREIGN = 8 };

struct search {
    const char *module;
    uintptr_t bias, main_bias;
    bool has_seen_main, is_found;
};

static int find_module(struct dl_phdr_info *module, size_t size, void *argument)
{
    struct search *search = argument;
    char program[sizeof(((struct frame *)0)->module)] = "";

    (void)size;
    if (!search->has_seen_main) {
        search->has_seen_main = true;
        search->main_bias = module->dlpi_addr;
        (void)!readlink("/proc/self/exe", program, sizeof(program) - 1);
    }
    search->bias = module->dlpi_addr;
    return search->is_found = strcmp(*program ? program : module->dlpi_name, search->module) == 0;
}

static void ignore_error(void *data, const char *message, int error)
{
    (void)data, (void)message, (void)error;
}

/* Whether a file is linked for a fixed address. */
static bool is_fixed(const char *path)
{
    ElfW(Ehdr) header = {0};
    int fd = open(path, O_RDONLY | O_CLOEXEC | O_NONBLOCK);

    if (fd >= 0) {
        (void)!pread(fd, &header, sizeof(header), 0);
        descriptor_discard(fd);
    }
    return header.e_type == ET_EXEC;
}

/* A file that only another process has loaded is read as if it were our own program. */
static struct backtrace_state *state_for(const struct frame *frame, uintptr_t *address)
{
    static struct backtrace_state *own;
    static struct {
        struct frame frame;
        struct backtrace_state *state;
    } foreign[MAX_FOREIGN];
    struct search search = {.module = frame->module};

    dl_iterate_phdr(find_module, &search);
    if (search.is_found) {
        *address = search.bias + frame->offset;
        return own = own ?: backtrace_create_state(NULL, true, ignore_error, NULL);
    }
    *address = (is_fixed(frame->module) ? 0 : search.main_bias) + frame->offset;
    for (unsigned i = 0; i < MAX_FOREIGN && access(frame->module, R_OK) == 0; i++) {
        if (!foreign[i].state) {
            foreign[i].frame = *frame;
            foreign[i].state =
                backtrace_create_state(foreign[i].frame.module, true, ignore_error, NULL);
        }
        if (strcmp(foreign[i].frame.module, frame->module) == 0)
            return foreign[i].state;
    }
    return NULL;
}

struct lookup {
    struct places *places;
    struct place place;
    bool has_line;
};

static int take_line(void *data, uintptr_t address, const char *file, int line,
                     const char *function)
{
    struct lookup *lookup = data;

    (void)address;
    if (file && line) {
        lookup->has_line = true;
        add_place(lookup->places, (struct place){function ?: "", file, line, lookup->place.frame});
    }
    return 0;
}

static void take_symbol(void *data, uintptr_t address, const char *name, uintptr_t start,
                        uintptr_t size)
{
    (void)address, (void)start, (void)size;
    ((struct lookup *)data)->place.function = name ?: "";
}

static void look_up(const struct frame *frame, struct places *places)
{
    struct lookup lookup = {places, {"", "", 0, frame}, false};
    uintptr_t address;
    struct backtrace_state *state = state_for(frame, &address);

    if (state)
        backtrace_pcinfo(state, address, take_line, ignore_error, &lookup);
    if (state && !lookup.has_line)
        backtrace_syminfo(state, address, take_symbol, ignore_error, &lookup);
    if (!lookup.has_line)
        add_place(places, lookup.place);
}

#else

/* FILE+OFFSET is what addr2line takes. */
static void look_up(const struct frame *frame, struct places *places)
{
    add_place(places, (struct place){"", "", 0, frame});
}

#endif

void symbols_look_up(const struct frames *frames, struct places *places)
{
    places->count = 0;
    for (const struct frame *frame = frames->list;
         frame < frames->list + MAX_FRAMES && frame->offset; frame++) {
        if (places->count && strcmp(places->list[places->count - 1].function, "main") == 0)
            return;
        if (!strstr(frame->module, "/libasan.") && !strstr(frame->module, "/libtsan."))
            look_up(frame, places);
    }
}

const struct place *places_choose(const struct places *places)
{
    for (const struct place *place = places->list; place < places->list + places->count; place++)
        if (place->line && strncmp(place->file, "/usr/", 5) != 0 &&
            !strstr(place->frame->module, "/libc."))
            return place;
    return places->count ? places->list : NULL;
}

static const char *place_format_briefly(const struct place *place, char *text, size_t size)
{
    if (!place)
        snprintf(text, size, "an unknown place");
    else if (place->line)
        snprintf(text, size, "%s:%d", base_name(place->file), place->line);
    else
        snprintf(text, size, "%s+%#llx", place->frame->module,
                 (unsigned long long)place->frame->offset);
    return text;
}

/* Most programs post through a function of their own, so its caller says more. */
const char *places_format_briefly(const struct places *places, char *text, size_t size)
{
    const struct place *place = places_choose(places);
    size_t used = strlen(place_format_briefly(place, text, size));

    if (place && place + 1 < places->list + places->count && place[1].line && size - used > 4)
        place_format_briefly(place + 1, stpcpy(text + used, " < "), size - used - 3);
    return text;
}

const char *places_format(const struct places *places, char *text, size_t size)
{
    char brief[300];
    size_t used = 0;

    place_format_briefly(NULL, text, size);
    for (unsigned i = 0; i < MIN(places->count, SHOWN_PLACES) && used < size; i++) {
        const struct place *place = &places->list[i];

        place_format_briefly(place, brief, sizeof(brief));
        used += snprintf(text + used, size - used, *place->function ? "%s%s (%s)" : "%s%s%s",
                         i ? " < " : "", place->function, brief);
    }
    return text;
}
