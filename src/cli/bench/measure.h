/* What is measured. Both sides call these together; the leading side's result is the figure. */
#pragma once

#include "cli/bench/endpoint.h"

#define LARGEST_MESSAGE ((size_t)4 << 20)

/* In microseconds. */
struct latency {
    double average, deviation, minimum, median, percentile_99, maximum;
};

struct operation {
    const char *name;
    bool is_limit;     /* the machine's own mechanism, without the adapter */
    size_t fixed_size; /* 0 if any will do */
    /* NULL if the operation is always available. */
    bool (*is_available)(struct endpoint *end);
    /* Sends one message. */
    void (*give)(struct endpoint *end, size_t size);
    /* Waits for the peer's message. NULL if the target takes no part. */
    void (*take)(struct endpoint *end, size_t size);
};

/* Ends with an entry whose name is NULL. */
extern const struct operation operations[];

/* Before endpoint_pair. */
void prepare_operations(void);

const struct operation *find_operation(const char *name);

/* Half a round trip if the target takes part; otherwise from the post to the completion. */
struct latency measure_latency(struct endpoint *end, const struct operation *operation, size_t size,
                               unsigned count);

/* Bytes a second, in one direction, with the send queue kept full. */
double measure_bandwidth(struct endpoint *end, const struct operation *operation, size_t size,
                         unsigned count);

/* Sorts the samples, which are in microseconds. */
struct latency summarize(double *samples, unsigned count);
