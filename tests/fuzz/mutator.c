/* Mutations that know where steps begin and end. */
#include "fuzz.h"

#include "base/random.h"

size_t LLVMFuzzerMutate(uint8_t *bytes, size_t size, size_t max_size);

enum { MAX_SEED_STEPS = 2048 };

struct step {
    uint8_t kind;
    struct input input;
};

struct story {
    unsigned count;
    struct step steps[MAX_SEED_STEPS];
};

static struct random generator;

static unsigned below(size_t limit)
{
    return random_below(&generator, limit);
}

static void split(struct story *story, struct input input, unsigned limit)
{
    struct step *step = story->steps;

    while (step < story->steps + limit && take_step(&input, &step->kind, &step->input))
        step++;
    story->count = step - story->steps;
}

/* `bytes` may be where the steps are now. */
static size_t join(const struct story *story, uint8_t *bytes, size_t max_size)
{
    static uint8_t joined[MAX_STEPS * (STEP_HEADER_SIZE + MAX_STEP_SIZE)];
    size_t size = 0;

    for (unsigned i = 0; i < MIN(story->count, MAX_STEPS); i++) {
        const struct input *input = &story->steps[i].input;

        if (size + STEP_HEADER_SIZE + input->size > max_size)
            break;
        joined[size] = story->steps[i].kind;
        store_be16(joined + size + 1, input->size);
        memcpy(joined + size + STEP_HEADER_SIZE, input->bytes, input->size);
        size += STEP_HEADER_SIZE + input->size;
    }
    memcpy(bytes, joined, size);
    return size;
}

/* Inserts a few consecutive steps of `source`, which may be the story itself. */
static void insert(struct story *story, const struct story *source)
{
    struct step chosen[8];
    unsigned first = below(source->count), at = below(story->count + 1);
    unsigned wanted = below(2) ? 1 : 1 + below(ARRAY_SIZE(chosen));
    unsigned count = MIN(wanted, source->count - first);

    memcpy(chosen, source->steps + first, count * sizeof(*chosen));
    memmove(story->steps + at + count, story->steps + at, (story->count - at) * sizeof(*chosen));
    memcpy(story->steps + at, chosen, count * sizeof(*chosen));
    story->count += count;
}

/* Sets a field of 1 to 8 bytes, in either byte order, to a number near a power of two. */
static void set_edge(uint8_t *bytes, size_t size)
{
    unsigned width = 1U << below(4);

    if (width > size)
        return;

    uint8_t *field = bytes + below(size - width + 1), number[sizeof(uint64_t)];
    uint64_t value = below(4) ? 1ULL << below(8 * width) : 0;

    value += (uint64_t)below(3) - 1;
    if (below(4))
        store_be64(number, value << (64 - 8 * width));
    else
        store_le64(number, value);
    memcpy(field, number, width);
}

static void change_bytes(struct input *input)
{
    static uint8_t bytes[MAX_STEP_SIZE];
    size_t size = input->size;
    unsigned choice = size ? below(8) : 0;
    size_t reach = below(3) ? size : MIN(size, 8); /* a step's first bytes say the most */

    memcpy(bytes, input->bytes, size);
    if (choice == 0) {
        size = LLVMFuzzerMutate(bytes, size, MIN(2 * size + 16, sizeof(bytes)));
    } else if (choice < 4) {
        /* Fields have fixed places, so what follows the changed part must not move. */
        size_t start = below(reach), length = MIN(size - start, 16);

        LLVMFuzzerMutate(bytes + start, length, length);
    } else if (choice < 6) {
        set_edge(bytes, reach);
    } else {
        size_t at = below(reach);

        bytes[at] = choice == 6 ? bytes[at] ^ 1U << below(8) : bytes[at] + below(9) - 4;
    }
    *input = (struct input){bytes, size};
}

size_t LLVMFuzzerCustomMutator(uint8_t *bytes, size_t size, size_t max_size, unsigned seed_number)
{
    static struct story story, seeds;

    generator.state = seed_number;
    if (!seeds.count)
        split(&seeds, seed_steps(), MAX_SEED_STEPS);
    split(&story, (struct input){bytes, size}, MAX_STEPS);

    struct step *step = &story.steps[below(story.count)];
    unsigned choice = story.count ? below(20) : 0;

    if (choice < 2)
        insert(&story, &seeds);
    else if (choice == 2)
        insert(&story, &story);
    else if (choice < 5)
        memmove(step, step + 1, (story.steps + --story.count - step) * sizeof(*step));
    else if (choice == 5)
        step->kind = below(2) ? step->kind ^ STEP_IS_LOGGED : below(target_kinds);
    else
        change_bytes(&step->input);
    return join(&story, bytes, max_size);
}

size_t LLVMFuzzerCustomCrossOver(const uint8_t *first, size_t first_size, const uint8_t *second,
                                 size_t second_size, uint8_t *bytes, size_t max_size,
                                 unsigned seed_number)
{
    static struct story story, other;

    generator.state = seed_number;
    /* libFuzzer would cross as often as it mutates, and stories would only grow. */
    if (below(8))
        return 0;
    split(&story, (struct input){first, first_size}, MAX_STEPS);
    split(&other, (struct input){second, second_size}, MAX_STEPS);
    insert(&story, &other);
    return join(&story, bytes, max_size);
}
