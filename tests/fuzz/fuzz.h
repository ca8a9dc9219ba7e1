/*
 * What the fuzz targets share. An input is a list of steps: each is a kind, a 16-bit size, and that
 * many bytes. Mutations keep that form, so that a long story survives a change in its middle.
 */
#pragma once

#include "base/bytes.h"
#include "base/util.h"

/* In a step's kind: the product logs all that it can during that step. */
#define STEP_IS_LOGGED 0x80

enum { STEP_HEADER_SIZE = 3, MAX_STEP_SIZE = 4200, MAX_STEPS = 100 };

/* The unread part of a step. */
struct input {
    const uint8_t *bytes;
    size_t size;
};

/* Each target defines these. A run is a start, some steps, and a finish. */
extern const unsigned target_kinds;
void target_prepare(void);
void target_start(void);
void target_step(unsigned kind, struct input *input);
void target_finish(void);
void target_make_seeds(void);

/* Steps. These read zeroes past the end. Numbers are big-endian. */
uint64_t take(struct input *input, unsigned size);
void take_bytes(struct input *input, void *bytes, size_t size);

/* The same, into a block from malloc() that has not a byte to spare. */
uint8_t *take_block(struct input *input, size_t size);

/* Splits off the first step of an input. Returns false if there is none. */
bool take_step(struct input *input, uint8_t *kind, struct input *step);

/* Seeds are recorded while they are played, so they can check that they get where they aim. */
void seed(const char *name, void (*story)(void));
void put(uint64_t value, unsigned size);
void put_bytes(const void *bytes, size_t size);
void put_without_last_zeroes(const void *bytes, size_t size);

/* Runs a step with the bytes that were put. One that another step plays is not recorded. */
void play(unsigned kind);

/* Plays a step whose fields are single bytes. */
#define PLAY(kind, ...)                                                                            \
    (put_bytes((uint8_t[]){__VA_ARGS__}, sizeof((uint8_t[]){__VA_ARGS__})), play(kind))

/* The steps of all seeds, one after another. */
struct input seed_steps(void);

extern bool is_making_seeds;

/* For a seed: whether the product has said this during the last step. */
bool has_logged(const char *words);

/* What clock_now() gives the product. Only a target moves it, or a spin on it. */
extern uint64_t fuzz_clock;

_Noreturn void fail(const char *file, int line, const char *condition);

/* What must hold for any input, and what must hold in a seed. */
#define REQUIRE(condition) ((condition) ? (void)0 : fail(__FILE__, __LINE__, #condition))
#define EXPECT(condition)  REQUIRE(!is_making_seeds || (condition))
