/* The adapter of this process: its start, fork and exit. */
#include "adapter/adapter.h"
#include "adapter/listings.h"
#include "adapter/thread_setup.h"
#include "base/clock.h"
#include "base/exit.h"
#include "base/fork.h"
#include "base/task_stat.h"
#include "fabric/roster.h"
#include "memory/kinds.h"

#include <unistd.h>

/* Far longer than anybody holds the lock, unless it waits for the thread that wants it. */
#define INTRUDER_PATIENCE (2 * SECOND)

_Static_assert(MAX_DEVICES <= HCA_MAX_PORTS, "each device is a port of the engine");

_Static_assert(MAX_SHARDS <= 32, "an intruder has a bit for each lock");

static struct favoured_lock locks[MAX_SHARDS];
static struct adapter *_Atomic running;
static pid_t running_in;

uint32_t adapter_intrude(void)
{
    uint32_t taken = 0;

    /* The count cannot grow once we have the first lock. */
    for (unsigned i = 0; i < (running ? running->shard_count : 1); i++)
        if (!favoured_lock_is_mine(&locks[i]) &&
            favoured_lock_try_until(&locks[i], clock_now() + INTRUDER_PATIENCE))
            taken |= 1U << i;
    return taken;
}

void adapter_end_intrusion(uint32_t taken)
{
    for (; taken; taken &= taken - 1)
        favoured_lock_release(&locks[__builtin_ctz(taken)]);
}

static __thread uint32_t locked_for_fork __attribute__((tls_model("initial-exec")));

static void before_fork(void)
{
    locked_for_fork = adapter_intrude();
    if (running && running->pages.fd >= 0)
        page_file_before_fork(&running->pages);
}

static void after_fork_in_parent(void)
{
    if (running)
        page_file_after_fork(&running->pages, false);
    adapter_end_intrusion(locked_for_fork);
}

static void after_fork_in_child(void)
{
    /* The child keeps its parent's adapters within reach, as inherited objects point to them. */
    static struct list inherited = {&inherited, &inherited};

    if (running)
        page_file_after_fork(&running->pages, true);
    listings_move_to(NULL);
    task_forget_self();
    thread_mark_main();
    for (unsigned i = 0; running && i < running->shard_count; i++) {
        running->shards[i]->is_inherited = true;
        running->shards[i]->is_wide = false;
        running->shards[i]->lock = locks;
    }
    if (running) {
        running->is_united = true;
        list_append(&inherited, &running->node);
    }
    running = NULL;
    memset(locks, 0, sizeof(locks));
}

__attribute__((constructor)) static void watch_forks(void)
{
    fork_watch(FORK_ADAPTER,
               (struct fork_handlers){before_fork, after_fork_in_parent, after_fork_in_child});
}

static void wake_thread(void)
{
    favoured_lock_acquire(locks);
    if (running)
        doorbell_ring(running->shards[0]->owner.watches.doorbell);
    favoured_lock_release(locks);
}

static int start(const struct adapter_face *face)
{
    struct adapter_config config = {
        .face = face,
        .settings = process_settings(),
        .memory_kinds = memory_kinds,
        .locks = locks,
        .joins_fabric = true,
    };
    struct device *devices = process_devices(&config.port_count);
    struct adapter *adapter;
    int cancel_state;

    for (unsigned i = 0; i < MAX_DEVICES; i++)
        config.ports[i] = &devices[i].port;
    thread_watch_main(wake_thread);
    pthread_setcancelstate(PTHREAD_CANCEL_DISABLE, &cancel_state);

    int error = adapter_create(&config, &adapter);

    pthread_setcancelstate(cancel_state, NULL);
    if (error)
        return error;
    regions_init(adapter);
    listings_move_to(adapter->tables);
    if (face->started)
        face->started(adapter->shards[0]);
    running = adapter;
    running_in = getpid();
    log_call("process %d is member %d of the fabric %s", running_in,
             adapter->shards[0]->member.number, adapter->fabric.path);
    return 0;
}

struct shard *process_open_shard(const struct adapter_face *face)
{
    int saved_errno = errno;

    if (!process_devices(NULL))
        return NULL;
    favoured_lock_acquire(locks);

    int error = running ? 0 : start(face);

    if (error)
        favoured_lock_release(locks);
    errno = error ? -error : saved_errno;
    return error ? NULL : running->shards[0];
}

bool process_sees_card(const struct wire_gid *gid)
{
    struct roster_key key = roster_key_of(gid);
    struct adapter *adapter = running;

    for (struct roster_walk walk = {.row = key.row};
         adapter && roster_next(&adapter->fabric, NULL, &walk);)
        if (walk.value == key.value)
            return true;
    return false;
}

const struct node_table *process_nodes(void)
{
    struct adapter *adapter = running;

    return adapter ? adapter->fabric.residence.table : NULL;
}

bool process_sees_node(const struct wire_gid *gid)
{
    const struct node_table *table = process_nodes();
    unsigned device;

    return table && (nodes_with_address(table, gid) >= 0 ||
                     nodes_with_named_address(table, gid, &device) >= 0);
}

static void say_goodbye(int status)
{
    (void)status;
    if (running_in != getpid())
        return;

    uint32_t taken = adapter_intrude();
    bool has_all = taken == (1ULL << running->shard_count) - 1;

    adapter_end_intrusion(has_all ? taken & ~1U : taken);
    if (!has_all)
        return;
    adapter_widen(running);
    /* The first is last, so that its disconnections follow the others' last answers. */
    for (unsigned i = running->shard_count; i--;)
        shard_prepare_exit(running->shards[i]);
    fabric_note_use(&running->fabric);
    shard_leave(running->shards[0]);
}

__attribute__((constructor)) static void watch_exit(void)
{
    exit_watch(EXIT_ADAPTER, say_goodbye);
}
