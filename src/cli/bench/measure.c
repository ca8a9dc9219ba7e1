#include "cli/bench/measure.h"

#include "base/clock.h"

#include <math.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/uio.h>

/* An inbox for each side, in memory that both have mapped. */
static uint8_t (*shared_inboxes)[LARGEST_MESSAGE];

/* Never 0. It is the last byte of each message, by which the target sees a write arrive. */
static uint8_t stamp;

void prepare_operations(void)
{
    shared_inboxes = map_memory(2 * LARGEST_MESSAGE, MAP_SHARED);
}

static bool is_stamped(uint8_t *inbox, size_t size)
{
    return atomic_load_explicit((_Atomic uint8_t *)&inbox[size - 1], memory_order_acquire) == stamp;
}

static void give_send(struct endpoint *end, size_t size)
{
    endpoint_post(end, IBV_WR_SEND, size);
}

static void take_send(struct endpoint *end, size_t size)
{
    (void)size;
    endpoint_await_arrival(end);
}

static void give_write(struct endpoint *end, size_t size)
{
    endpoint_post(end, IBV_WR_RDMA_WRITE, size);
}

static void take_write(struct endpoint *end, size_t size)
{
    while (!is_stamped(end->inbox, size))
        endpoint_poll(end);
}

static void give_read(struct endpoint *end, size_t size)
{
    endpoint_post(end, IBV_WR_RDMA_READ, size);
}

static void give_atomic(struct endpoint *end, size_t size)
{
    endpoint_post(end, IBV_WR_ATOMIC_FETCH_AND_ADD, size);
}

static void give_memcpy(struct endpoint *end, size_t size)
{
    uint8_t *inbox = shared_inboxes[!end->leads];

    memcpy(inbox, end->outbox, size - 1);
    atomic_store_explicit((_Atomic uint8_t *)&inbox[size - 1], stamp, memory_order_release);
}

static void take_memcpy(struct endpoint *end, size_t size)
{
    while (!is_stamped(shared_inboxes[end->leads], size))
        continue;
}

static bool copy_to_peer(struct endpoint *end, size_t size)
{
    uint8_t *inbox = (uint8_t *)(uintptr_t)end->peer_inbox.address;
    struct iovec local = {end->outbox, size};
    struct iovec remote[] = {{inbox, size - 1}, {inbox + size - 1, 1}};

    return process_vm_writev(end->peer, &local, 1, remote, 2, 0) == (ssize_t)size;
}

static bool both_may_copy(struct endpoint *end)
{
    bool we_may = copy_to_peer(end, 1), peer_may = we_may;

    endpoint_swap(end, &peer_may, sizeof(peer_may));
    return we_may && peer_may;
}

static void give_copy(struct endpoint *end, size_t size)
{
    require(copy_to_peer(end, size), "process_vm_writev");
}

static void take_copy(struct endpoint *end, size_t size)
{
    while (!is_stamped(end->inbox, size))
        continue;
}

const struct operation operations[] = {
    {"send", .give = give_send, .take = take_send},
    {"write", .give = give_write, .take = take_write},
    {"read", .give = give_read},
    {"fetch_add", .fixed_size = 8, .give = give_atomic},
    {"memcpy", .is_limit = true, .give = give_memcpy, .take = take_memcpy},
    {"process_vm_writev", .is_limit = true, .is_available = both_may_copy, .give = give_copy,
     .take = take_copy},
    {0},
};

const struct operation *find_operation(const char *name)
{
    for (const struct operation *operation = operations; operation->name; operation++)
        if (strcmp(operation->name, name) == 0)
            return operation;
    return NULL;
}

static int compare_samples(const void *a, const void *b)
{
    double first = *(const double *)a, second = *(const double *)b;

    return (first > second) - (first < second);
}

struct latency summarize(double *samples, unsigned count)
{
    double average = 0, variance = 0;

    qsort(samples, count, sizeof(*samples), compare_samples);
    for (unsigned i = 0; i < count; i++)
        average += samples[i] / count;
    for (unsigned i = 0; i < count; i++)
        variance += (samples[i] - average) * (samples[i] - average) / count;
    return (struct latency){
        .average = average,
        .deviation = sqrt(variance),
        .minimum = samples[0],
        .median = samples[count / 2],
        .percentile_99 = samples[(size_t)count * 99 / 100],
        .maximum = samples[count - 1],
    };
}

/* Clears old stamps, and lets both sides start together. */
static void start_together(struct endpoint *end, size_t size)
{
    endpoint_meet(end);
    end->inbox[size - 1] = shared_inboxes[end->leads][size - 1] = stamp = 0;
    endpoint_meet(end);
}

/* The follower polls until the leader says that it is done, so it serves without a wake-up. */
static void stop_together(struct endpoint *end)
{
    if (end->leads)
        endpoint_post(end, IBV_WR_SEND, 0);
    else
        endpoint_await_arrival(end);
    endpoint_await_sends(end);
}

static void give_stamped(struct endpoint *end, const struct operation *operation, size_t size)
{
    end->outbox[size - 1] = stamp;
    operation->give(end, size);
}

static void exchange(struct endpoint *end, const struct operation *operation, size_t size)
{
    stamp = stamp % UINT8_MAX + 1;
    if (end->leads) {
        give_stamped(end, operation, size);
        if (operation->take)
            operation->take(end, size);
        else
            endpoint_await_sends(end);
    } else if (operation->take) {
        operation->take(end, size);
        give_stamped(end, operation, size);
    }
}

struct latency measure_latency(struct endpoint *end, const struct operation *operation, size_t size,
                               unsigned count)
{
    double *samples = calloc(count, sizeof(*samples));
    double trips = operation->take ? 2 : 1;

    require(samples, "calloc");
    start_together(end, size);
    for (unsigned i = 0; i <= count / 10; i++)
        exchange(end, operation, size);

    uint64_t before = clock_now();

    for (unsigned i = 0; i < count; i++) {
        exchange(end, operation, size);

        uint64_t after = end->leads ? clock_now() : before;

        samples[i] = (double)(after - before) / MICROSECOND / trips;
        before = after;
    }
    stop_together(end);

    struct latency latency = summarize(samples, count);

    free(samples);
    return latency;
}

double measure_bandwidth(struct endpoint *end, const struct operation *operation, size_t size,
                         unsigned count)
{
    start_together(end, size);

    uint64_t start = clock_now();

    for (unsigned i = 0; i < count; i++) {
        if (end->leads)
            operation->give(end, size);
        else if (operation->give == give_send)
            endpoint_await_arrival(end);
    }
    endpoint_await_sends(end);

    double seconds = (double)(clock_now() - start) / SECOND;

    stop_together(end);
    return (double)size * count / seconds;
}
