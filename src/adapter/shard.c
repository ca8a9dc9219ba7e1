/* A host's life in its process: start, fork and exit. */
#include "adapter/adapter.h"
#include "adapter/injection.h"
#include "adapter/regions.h"
#include "adapter/thread_setup.h"
#include "base/clock.h"
#include "base/descriptor.h"
#include "base/fork.h"
#include "base/segment.h"
#include "base/watch.h"

#include <errno.h>
#include <sched.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/random.h>
#include <time.h>
#include <unistd.h>

/* Far longer than anybody holds the lock, unless it waits for the thread that wants it. */
#define INTRUDER_PATIENCE (2 * SECOND)

_Static_assert(MAX_DEVICES <= HCA_MAX_PORTS, "each device is a port of the engine");

struct favoured_lock host_lock;
static struct adapter *running;
static pid_t running_in;

static int create_tables(struct adapter *adapter)
{
    struct {
        uint64_t cookie;
        struct hca_key_cipher cipher;
        struct random random;
    } secrets;

    if (getrandom(&secrets, sizeof(secrets), 0) != sizeof(secrets))
        return -errno;
    adapter->tables_fd = segment_create("softhca-tables", sizeof(struct tables));
    if (adapter->tables_fd < 0)
        return adapter->tables_fd;
    adapter->tables = segment_map(adapter->tables_fd, sizeof(struct tables));
    if (!adapter->tables)
        return -ENOMEM;

    fabric_show_tables(&adapter->shard.fabric, adapter->tables_fd);
    adapter->shard.random = secrets.random;
    adapter->shard.census = &adapter->tables->census;
    adapter->tables->cookie = secrets.cookie;
    adapter->tables->cipher = secrets.cipher;
    adapter->tables->needs_doorbell = true;
    adapter->tables->cpu = -1;
    adapter->shard.hca.keys =
        (struct hca_key_table){adapter->tables->keys, TABLES_MAX_KEYS, secrets.cipher};
    if (!adapter->shard.settings->zero_copy || !adapter->pid_namespace)
        return 0;
    if (segment_is_allowed(PAGE_FILE_SIZE))
        return page_file_create(&adapter->pages);
    log_call("no zero copy: it needs a sparse file as large as the address space (ulimit -f)");
    return 0;
}

static void prepare(struct adapter *adapter, const struct adapter_face *face)
{
    struct shard *shard = &adapter->shard;

    shard->face = face;
    shard->settings = process_settings();
    list_init(&shard->services);
    shard->max_groups = ADAPTER_MAX_GROUPS;
    shard->max_group_qps = ADAPTER_MAX_GROUP_QPS;

    adapter->engine_face = face->hca;
    adapter->engine_face.copy_guarded = region_copy_guarded;
    adapter->engine_face.is_writable = region_is_writable;
    adapter->engine_face.translate = region_translate;
    shard->hca.face = &adapter->engine_face;
    shard->hca.link = &host_link;
    hca_init(&shard->hca);

    adapter->spare_descriptor = -1;
    adapter->tables_fd = adapter->listener.fd = adapter->pages.fd = -1;
    adapter->progress.epoll = adapter->progress.doorbell = -1;
    adapter->pid_namespace = shard->settings->link == LINK_RING ? 0 : gate_pid_namespace();
    adapter->retry_at = TIME_NEVER;
    list_init(&adapter->peers);
    list_init(&adapter->strangers);
    list_init(&adapter->touched);
    list_init(&adapter->held_qps);
    list_init(&adapter->xrc.relays);
    list_init(&adapter->xrc.proxies);
    list_init(&adapter->xrc.abandoned);
    multicast_init(adapter);
}

static int start(struct adapter *adapter)
{
    struct shard *shard = &adapter->shard;
    int error = fabric_join(&shard->fabric, shard->settings);

    shard->hca.counters = shard->fabric.counters;
    /* We listen before we claim numbers, so that whoever finds a number can reach us. */
    if (error || (error = create_tables(adapter)) || (error = progress_init(adapter)) ||
        (error = peers_listen(adapter)) || (error = numbers_init(adapter)) ||
        (error = net_start(adapter)) || (error = tap_init(adapter)))
        return error;
    return progress_start(adapter);
}

static void abandon(struct adapter *adapter)
{
    if (adapter->net)
        net_abandon(adapter);
    tap_destroy(adapter);
    numbers_destroy(adapter);
    descriptor_close(adapter->listener.fd);
    descriptor_close(adapter->spare_descriptor);
    descriptor_close(adapter->progress.doorbell);
    descriptor_close(adapter->progress.epoll);
    segment_unmap(adapter->tables, sizeof(struct tables));
    descriptor_close(adapter->tables_fd);
    descriptor_close(adapter->pages.fd);
    fabric_leave(&adapter->shard.fabric);
    free(adapter);
}

bool adapter_intrude(void)
{
    return !favoured_lock_is_mine(&host_lock) &&
           favoured_lock_try_until(&host_lock, clock_now() + INTRUDER_PATIENCE);
}

void adapter_end_intrusion(bool has_lock)
{
    if (has_lock)
        favoured_lock_release(&host_lock);
}

static __thread bool is_locked_for_fork __attribute__((tls_model("initial-exec")));

static void before_fork(void)
{
    is_locked_for_fork = adapter_intrude();
    if (running && running->pages.fd >= 0)
        page_file_before_fork(&running->pages);
}

static void after_fork_in_parent(void)
{
    if (running)
        page_file_after_fork(&running->pages, false);
    adapter_end_intrusion(is_locked_for_fork);
}

static void after_fork_in_child(void)
{
    /* The child keeps its parent's hosts within reach, as inherited objects point to them. */
    static struct list inherited = {&inherited, &inherited};

    if (running)
        page_file_after_fork(&running->pages, true);
    gate_forget_thread();
    thread_mark_main();
    if (running) {
        running->shard.is_inherited = true;
        list_append(&inherited, &running->touched);
    }
    running = NULL;
    host_lock = (struct favoured_lock){.last_holder = NULL};
}

__attribute__((constructor)) static void watch_forks(void)
{
    fork_watch(FORK_ADAPTER,
               (struct fork_handlers){before_fork, after_fork_in_parent, after_fork_in_child});
}

static void wake_thread(void)
{
    favoured_lock_acquire(&host_lock);
    if (running)
        doorbell_ring(running->progress.doorbell);
    favoured_lock_release(&host_lock);
}

static int start_running(const struct adapter_face *face)
{
    struct adapter *adapter = calloc(1, sizeof(*adapter));
    int cancel_state;

    if (!adapter)
        return -ENOMEM;
    prepare(adapter, face);
    thread_watch_main(wake_thread);
    pthread_setcancelstate(PTHREAD_CANCEL_DISABLE, &cancel_state);

    int error = start(adapter);

    pthread_setcancelstate(cancel_state, NULL);
    if (error) {
        abandon(adapter);
        return error;
    }
    regions_init(adapter);
    running = adapter;
    running_in = getpid();
    log_call("process %d is member %d of the fabric %s", running_in, adapter->shard.fabric.member,
             adapter->shard.fabric.path);
    return 0;
}

struct shard *shard_open(const struct adapter_face *face)
{
    int saved_errno = errno;

    if (!process_devices(NULL))
        return NULL;
    favoured_lock_acquire(&host_lock);

    int error = running ? 0 : start_running(face);

    if (error)
        favoured_lock_release(&host_lock);
    errno = error ? -error : saved_errno;
    return error ? NULL : &running->shard;
}

void shard_add_service(struct shard *shard, struct shard_service *service)
{
    list_append(&shard->services, &service->node);
    shard_deadline_changed(shard);
}

__attribute__((destructor)) static void say_goodbye(void)
{
    if (running_in != getpid() || !adapter_intrude())
        return;

    struct shard *shard = &running->shard;

    hca_send_acks(&shard->hca);
    hca_run(&shard->hca);

    struct shard_qp *qp;

    for (uint32_t cursor = 0; (qp = shard_qp_next(shard, &cursor));)
        qp_send_last_answers(qp);
    list_for_each (node, &shard->services) {
        struct shard_service *service = container_of(node, struct shard_service, node);

        if (service->exiting)
            service->exiting(service);
    }
    fabric_note_use(&shard->fabric);
    shard_leave(shard);
}
