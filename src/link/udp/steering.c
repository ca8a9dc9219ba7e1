#include "link/udp/steering.h"

#include "base/bytes.h"
#include "base/descriptor.h"
#include "base/file_growth.h"
#include "base/log.h"
#include "fabric/access.h"
#include "link/udp/filter.h"

#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <stdatomic.h>
#include <stdio.h>
#include <sys/inotify.h>
#include <sys/mman.h>
#include <sys/random.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

enum {
    SPARE_PROBES = 8, /* for the sockets of processes that are dying */
    PROBE_SURVEY_OFFSET = 12,
    PROBE_SECRET_OFFSET = 16,
    PROBE_SIZE = 24,
    DISCARD_PORT = 9, /* from which nothing comes */
    BIND_ATTEMPTS = 50,
    BIND_PAUSE_MICROSECONDS = 10000,
};

/* A departure is announced a little before or after its socket closes, so surveys are repeated. */
#define FIRST_SURVEY_GAP (2 * MILLISECOND)
#define LAST_SURVEY_GAP  (512 * MILLISECOND)

static const struct udp_steering closed = {.socket.fd = -1, .departures = -1, .table_fd = -1};

/* A process cannot see its own locks, so its shards note their seats here. A child has none. */
static pid_t seated[UDP_MAX_SEATS];

static bool is_ours(unsigned seat)
{
    return seated[seat] && seated[seat] == getpid();
}

static unsigned seats_used(const struct udp_table *table)
{
    unsigned count = table->seats_used;

    return MIN(count, UDP_MAX_SEATS);
}

static bool has_socket(const struct udp_seat *seat)
{
    return seat->tenancy % 2 && seat->holds_port;
}

static struct flock lock_for(unsigned seat)
{
    return (struct flock){.l_type = F_WRLCK, .l_whence = SEEK_SET, .l_start = seat, .l_len = 1};
}

/* Frees the seats of the dead, and counts the sockets of the other processes. */
static unsigned count_others(struct udp_steering *steering)
{
    struct udp_table *table = steering->table;
    unsigned count = 0;

    for (unsigned i = 0; i < seats_used(table); i++) {
        struct udp_seat *seat = &table->seats[i];
        unsigned tenancy = seat->tenancy;
        struct flock lock = lock_for(i);

        if (seat == steering->seat || tenancy % 2 == 0)
            continue;
        if (!is_ours(i) && fcntl(steering->table_fd, F_GETLK, &lock) == 0 && lock.l_type == F_UNLCK)
            atomic_compare_exchange_strong(&seat->tenancy, &tenancy, tenancy + 1);
        count += has_socket(seat);
    }
    return count;
}

static void build_filter(const struct udp_table *table, struct udp_filter *filter)
{
    unsigned sockets = 0;

    udp_filter_begin(filter);
    for (unsigned i = 0; i < seats_used(table); i++) {
        const struct udp_seat *seat = &table->seats[i];

        if (!has_socket(seat))
            continue;
        sockets++;
        for (unsigned k = 0; k < seat->key_count && k < UDP_KEYS_PER_SEAT; k++)
            udp_filter_add(filter, seat->keys[k], seat->socket_index);
    }
    udp_filter_end(filter, sockets);
}

/* Two processes may do this at once: one that installs a stale filter goes round again. */
static void publish(struct udp_steering *steering)
{
    struct udp_table *table = steering->table;
    struct udp_filter filter;
    unsigned changes = ++table->changes, seen;

    if (!descriptor_is_kept(steering->socket.fd))
        return;
    do {
        seen = changes;
        build_filter(table, &filter);

        struct sock_fprog program = {filter.length, filter.code};

        /* EINVAL: our socket has been the only one, so there is no group yet. */
        if (setsockopt(steering->socket.fd, SOL_SOCKET, SO_ATTACH_REUSEPORT_CBPF, &program,
                       sizeof(program)) &&
            errno != EINVAL)
            log_call("packets cannot be steered, and will be passed on: %s", strerror(errno));
        changes = table->changes;
    } while (changes != seen);
}

static int open_table(struct udp_steering *steering, const char *path)
{
    uint64_t unset = 0, secret;

    steering->table_fd =
        descriptor_keep(fabric_open_file(AT_FDCWD, path, O_RDWR | O_CREAT | O_CLOEXEC));
    if (steering->table_fd < 0 || getrandom(&secret, sizeof(secret), 0) < 0)
        return -errno;

    int error = file_reserve(steering->table_fd, 0, offsetof(struct udp_table, seats));

    if (error)
        return error;

    void *table = mmap(NULL, sizeof(struct udp_table), PROT_READ | PROT_WRITE, MAP_SHARED,
                       steering->table_fd, 0);

    if (table == MAP_FAILED)
        return -errno;
    /* A child would delay the close event. */
    madvise(table, sizeof(struct udp_table), MADV_DONTFORK);
    steering->table = table;
    atomic_compare_exchange_strong(&steering->table->secret, &unset, secret);
    return 0;
}

static int take_seat(struct udp_steering *steering)
{
    struct udp_table *table = steering->table;

    for (unsigned i = 0; i < UDP_MAX_SEATS; i++) {
        struct udp_seat *seat = &table->seats[i];
        struct flock lock = lock_for(i);

        if (is_ours(i))
            continue;
        if (fcntl(steering->table_fd, F_SETLK, &lock)) {
            if (errno != EAGAIN && errno != EACCES)
                return -errno;
            continue;
        }

        int error = file_reserve(steering->table_fd, 0, (char *)(seat + 1) - (char *)table);

        if (error)
            return error;
        seat->holds_port = false;
        seat->key_count = 0;
        seat->tenancy = (seat->tenancy + 2) | 1;
        for (unsigned used = table->seats_used; used <= i;)
            atomic_compare_exchange_weak(&table->seats_used, &used, i + 1);
        steering->seat = seat;
        seated[i] = getpid();
        return 0;
    }
    return -EUSERS;
}

/*
 * The kernel would let us into the group of any program of this user, another fabric's included. So
 * the first of a fabric binds alone, and only then agrees to share.
 */
static int try_to_bind(struct udp_steering *steering)
{
    const struct udp_socket *socket = &steering->socket;
    unsigned others = count_others(steering);
    int error = udp_socket_set(socket, SOL_SOCKET, SO_REUSEPORT, others > 0);

    if (!error)
        error = udp_socket_bind(socket, WIRE_ROCE_UDP_PORT);
    if (!error)
        error = udp_socket_set(socket, SOL_SOCKET, SO_REUSEPORT, true);
    steering->seat->socket_index = others; /* a good guess, until a probe arrives */
    steering->seat->holds_port = !error;
    return error;
}

static int bind_port(struct udp_steering *steering)
{
    int error = try_to_bind(steering);

    /* The port may be held by a process of this fabric that is just starting, or dying. */
    for (int i = 1; i < BIND_ATTEMPTS && error == -EADDRINUSE; i++) {
        usleep(BIND_PAUSE_MICROSECONDS);
        error = try_to_bind(steering);
    }
    return error;
}

/* However a process ends, the kernel closes the table for it. */
static int watch_departures(const char *path)
{
    int fd = descriptor_keep(inotify_init1(IN_NONBLOCK | IN_CLOEXEC));

    if (fd >= 0 && inotify_add_watch(fd, path, IN_CLOSE_WRITE) < 0) {
        descriptor_close(fd);
        return -1;
    }
    return fd;
}

int udp_steering_open(struct udp_steering *steering, const char *directory, unsigned interface)
{
    struct stat network = {0};
    char path[PATH_MAX];

    *steering = closed;

    /* Containers may share the directory, each with a network of its own. */
    stat("/proc/thread-self/ns/net", &network);
    snprintf(path, sizeof(path), "%s/udp-%ju-%u", directory, (uintmax_t)network.st_ino, interface);

    int error = open_table(steering, path);

    if (!error)
        error = take_seat(steering);
    if (!error)
        error = udp_socket_open(&steering->socket, interface);
    if (!error)
        error = bind_port(steering);
    if (error) {
        udp_steering_close(steering);
        return error;
    }
    steering->departures = watch_departures(path);
    steering->survey = steering->table->surveys;
    publish(steering);
    return 0;
}

void udp_steering_close(struct udp_steering *steering)
{
    descriptor_close(steering->departures);
    udp_socket_close(&steering->socket);
    if (steering->seat)
        seated[steering->seat - steering->table->seats] = 0;
    if (steering->table)
        munmap(steering->table, sizeof(*steering->table));
    descriptor_close(steering->table_fd);
    *steering = closed;
}

/* Connecting gives the socket an address, and Linux then rehashes it out of its group. */
void udp_steering_withdraw(struct udp_steering *steering)
{
    union udp_address address;
    socklen_t address_size = udp_address_of(&address, &steering->address);

    address.ipv4.sin_port = htons(DISCARD_PORT); /* at the same place for IPv6 */
    if (descriptor_is_kept(steering->socket.fd) &&
        syscall(SYS_connect, steering->socket.fd, &address.any, address_size))
        log_call("port 4791 cannot be left in good order: %s", strerror(errno));
}

void udp_steering_add(struct udp_steering *steering, uint32_t key)
{
    struct udp_seat *seat = steering->seat;
    unsigned count = seat->key_count;

    if (count >= UDP_KEYS_PER_SEAT)
        return;
    seat->keys[count] = key;
    seat->key_count = count + 1;
    publish(steering);
}

void udp_steering_remove(struct udp_steering *steering, uint32_t key)
{
    struct udp_seat *seat = steering->seat;
    unsigned count = seat->key_count;

    for (unsigned i = 0; i < count && count <= UDP_KEYS_PER_SEAT; i++) {
        if (seat->keys[i] == key) {
            seat->keys[i] = seat->keys[count - 1];
            seat->key_count = count - 1;
            publish(steering);
            return;
        }
    }
}

bool udp_steering_take_probe(struct udp_steering *steering, const uint8_t *bytes, size_t size)
{
    if (size != PROBE_SIZE || bytes[0] != UDP_PROBE_OPCODE ||
        load_be64(bytes + PROBE_SECRET_OFFSET) != steering->table->secret)
        return false;

    uint32_t index = load_be32(bytes + UDP_PROBE_INDEX_OFFSET);
    uint32_t survey = load_be32(bytes + PROBE_SURVEY_OFFSET);
    int32_t newer = survey - steering->survey;
    unsigned believed = steering->seat->socket_index;

    /* A probe for an index past the last lands anywhere, so the lowest that we get is our index. */
    if (newer < 0 || (newer == 0 && index >= believed))
        return true;
    steering->survey = survey;
    if (index != believed) {
        steering->seat->socket_index = index;
        publish(steering);
    }
    return true;
}

static void survey(struct udp_steering *steering)
{
    unsigned others = count_others(steering);
    uint8_t probe[PROBE_SIZE] = {UDP_PROBE_OPCODE};
    union udp_address address;
    socklen_t address_size = udp_address_of(&address, &steering->address);

    publish(steering);
    if ((!others && !steering->seat->socket_index) || wire_gid_is_zero(&steering->address) ||
        !descriptor_is_kept(steering->socket.fd))
        return;
    store_be32(probe + PROBE_SURVEY_OFFSET, ++steering->table->surveys);
    store_be64(probe + PROBE_SECRET_OFFSET, steering->table->secret);
    for (unsigned index = 0; index <= others + SPARE_PROBES; index++) {
        store_be32(probe + UDP_PROBE_INDEX_OFFSET, index);
        syscall(SYS_sendto, steering->socket.fd, probe, sizeof(probe), 0, &address.any,
                address_size);
    }
}

void udp_steering_review(struct udp_steering *steering)
{
    char events[4096];

    while (steering->departures >= 0 && descriptor_is_kept(steering->departures) &&
           syscall(SYS_read, steering->departures, events, sizeof(events)) > 0)
        continue;
    steering->next_survey = steering->survey_gap = 0;
}

void udp_steering_doubt(struct udp_steering *steering, uint64_t now)
{
    if (steering->next_survey == TIME_NEVER)
        steering->next_survey = MAX(now, steering->table->surveyed_at + LAST_SURVEY_GAP);
}

/*
 * Every process hears of a departure, and one survey serves them all. It is claimed beforehand,
 * since its probes wake the others. Their clocks may have been read later than `now`.
 */
static bool claim_survey(struct udp_table *table, uint64_t now, uint64_t spacing)
{
    uint64_t latest = table->surveyed_at;

    return MAX(now, latest) - MIN(now, latest) >= spacing &&
           atomic_compare_exchange_strong(&table->surveyed_at, &latest, now);
}

void udp_steering_advance(struct udp_steering *steering, uint64_t now)
{
    uint64_t gap = steering->survey_gap;

    if (now < steering->next_survey)
        return;
    if (claim_survey(steering->table, now, MAX(gap, FIRST_SURVEY_GAP) / 2))
        survey(steering);
    steering->survey_gap = gap ? MIN(4 * gap, LAST_SURVEY_GAP) : FIRST_SURVEY_GAP;
    steering->next_survey =
        gap < LAST_SURVEY_GAP || steering->departures < 0 ? now + steering->survey_gap : TIME_NEVER;
}
