/*
 * libFuzzer's entry points, and the seeds. Beside libFuzzer's own options there are:
 *
 *   --seeds=DIRECTORY   write the seeds there first
 *   --verbose           print each step, and the product's log
 */
#include "fuzz.h"

#include "base/log.h"

#include <limits.h>
#include <signal.h>
#include <stdarg.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>

bool is_making_seeds;
uint64_t fuzz_clock = SECOND;

/* A step that reads the clock this often is spinning on it, as a thread does for a busy lock. */
enum { SPINNING_READS = 100000 };

static atomic_uint clock_reads;

uint64_t __wrap_clock_now(void)
{
    if (clock_reads++ > SPINNING_READS)
        fuzz_clock += MICROSECOND;
    return fuzz_clock;
}

static const char *seed_directory;
static bool is_verbose, is_recording;
static uint8_t pending[MAX_STEP_SIZE], recorded[1 << 18];
static size_t pending_size, recorded_size;

void fail(const char *file, int line, const char *condition)
{
    fprintf(stderr, "%s:%d: it is not true that %s\n", file, line, condition);
    abort();
}

/* In place of base/log.c: a line is formatted, which may find a fault, but seldom written. */
enum log_level log_level = LOG_ERRORS;
static char logged[1 << 14];

void log_line(const char *format, ...)
{
    char line[1024];
    va_list arguments;

    va_start(arguments, format);
    vsnprintf(line, sizeof(line), format, arguments);
    va_end(arguments);
    if (is_verbose)
        fprintf(stderr, "    %s\n", line);
    if (is_making_seeds)
        strncat(logged, line, sizeof(logged) - strlen(logged) - 1);
}

bool has_logged(const char *words)
{
    return strstr(logged, words);
}

void log_limited(const char *format, ...) __attribute__((alias("log_line")));

void log_as_it_is(const char *text, size_t length)
{
    log_line("%.*s", (int)length, text);
}

void log_follow_stderr(void)
{
}

void take_bytes(struct input *input, void *bytes, size_t size)
{
    size_t present = MIN(size, input->size);

    memcpy(bytes, input->bytes, present);
    memset((uint8_t *)bytes + present, 0, size - present);
    input->bytes += present;
    input->size -= present;
}

uint64_t take(struct input *input, unsigned size)
{
    uint8_t bytes[sizeof(uint64_t)] = {0};

    take_bytes(input, bytes + sizeof(bytes) - size, size);
    return load_be64(bytes);
}

uint8_t *take_block(struct input *input, size_t size)
{
    uint8_t *block = malloc(size);

    REQUIRE(block);
    take_bytes(input, block, size);
    return block;
}

bool take_step(struct input *input, uint8_t *kind, struct input *step)
{
    if (input->size < STEP_HEADER_SIZE)
        return false;
    *kind = take(input, 1);

    size_t size = take(input, 2);

    *step = (struct input){input->bytes, MIN(MIN(size, MAX_STEP_SIZE), input->size)};
    input->bytes += step->size;
    input->size -= step->size;
    return true;
}

void put_bytes(const void *bytes, size_t size)
{
    REQUIRE(pending_size + size <= sizeof(pending));
    memcpy(pending + pending_size, bytes, size);
    pending_size += size;
}

void put_without_last_zeroes(const void *bytes, size_t size)
{
    while (size && !((const uint8_t *)bytes)[size - 1])
        size--;
    put_bytes(bytes, size);
}

void put(uint64_t value, unsigned size)
{
    uint8_t bytes[sizeof(value)];

    store_be64(bytes, value);
    put_bytes(bytes + sizeof(bytes) - size, size);
}

static void run_step(unsigned kind, struct input step, bool is_logged)
{
    if (is_verbose) {
        fprintf(stderr, "step %u:", kind);
        for (size_t i = 0; i < step.size; i++)
            fprintf(stderr, "%s%02x", i % 4 ? "" : " ", step.bytes[i]);
        fputc('\n', stderr);
    }
    *logged = '\0';
    log_level = is_logged || is_verbose ? LOG_PACKETS : LOG_ERRORS;
    clock_reads = 0;
    target_step(kind, &step);
}

void play(unsigned kind)
{
    uint8_t bytes[MAX_STEP_SIZE];
    struct input step = {memcpy(bytes, pending, pending_size), pending_size};
    bool was_recording = is_recording;

    pending_size = 0;
    if (is_recording) {
        uint8_t *header = recorded + recorded_size;

        recorded_size += STEP_HEADER_SIZE + step.size;
        REQUIRE(recorded_size <= sizeof(recorded));
        header[0] = kind;
        store_be16(header + 1, step.size);
        memcpy(header + STEP_HEADER_SIZE, step.bytes, step.size);
    }
    is_recording = false;
    run_step(kind, step, false);
    is_recording = was_recording;
}

static void save(const char *name, const uint8_t *bytes, size_t size)
{
    char path[PATH_MAX];

    snprintf(path, sizeof(path), "%s/%s", seed_directory, name);

    FILE *file = fopen(path, "wb");

    REQUIRE(file);

    size_t written = fwrite(bytes, 1, size, file);

    REQUIRE(fclose(file) == 0 && written == size);
}

void seed(const char *name, void (*story)(void))
{
    size_t start = recorded_size;

    if (is_verbose)
        fprintf(stderr, "seed %s\n", name);
    target_start();
    is_recording = true;
    story();
    is_recording = false;
    target_finish();
    if (seed_directory)
        save(name, recorded + start, recorded_size - start);
}

struct input seed_steps(void)
{
    return (struct input){recorded, recorded_size};
}

/* libFuzzer keeps the input after an abort, but not after every fatal signal. */
static void die_loudly(int number)
{
    (void)number;
    abort();
}

int LLVMFuzzerInitialize(const int *argc, char ***argv)
{
    static const char seeds[] = "--seeds=";

    for (int i = 1; i < *argc; i++) {
        if (strncmp((*argv)[i], seeds, strlen(seeds)) == 0)
            seed_directory = (*argv)[i] + strlen(seeds);
        is_verbose |= strcmp((*argv)[i], "--verbose") == 0;
    }
    signal(SIGPIPE, die_loudly);
    target_prepare();
    is_making_seeds = true;
    target_make_seeds();
    is_making_seeds = false;
    return 0;
}

int LLVMFuzzerTestOneInput(const uint8_t *bytes, size_t size)
{
    struct input input = {bytes, size}, step;
    uint8_t kind;

    log_level = LOG_ERRORS;
    target_start();
    for (int i = 0; i < MAX_STEPS && take_step(&input, &kind, &step); i++)
        run_step((kind & ~STEP_IS_LOGGED) % target_kinds, step, kind & STEP_IS_LOGGED);
    target_finish();
    return 0;
}
