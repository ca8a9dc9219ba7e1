#include "fabric/fabric.h"

#include "base/descriptor.h"
#include "base/lock.h"
#include "base/log.h"
#include "base/unix_socket.h"
#include "fabric/roster.h"
#include "fabric/sweep.h"

#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <string.h>
#include <sys/auxv.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <unistd.h>

/* Open to all, for a member that changes its user. The fabric's own mode keeps strangers out. */
#define MEMBERS      "members"
#define MEMBERS_MODE 0711
#define MEMBER_MODE  0666

#define LAST_CELL ((1ULL << CLAIM_CELL_BITS) - 1)

/* So many descriptor numbers fit a cell's name, beside a member and a shard. */
#define TABLES_FDS (1 << 28)

/* Numbers go round this many before one is used again, so that a death is known by then. */
#define MEMBER_ROTATION 64

/* A sweep is brief, unless its process is stopped. */
#define SWEEP_WAITS 5000

/* Then we must not sweep: closing any descriptor of our own claims file would drop them all. */
static atomic_bool holds_claims;

int fabric_complain(const char *path, const char *doing)
{
    int error = errno;

    log_error("cannot %s the fabric %s: %s", doing, path, strerror(error));
    return -error;
}

static int make_directory(const char *path, bool is_given)
{
    struct stat status;

    if ((mkdir(path, 0700) && errno != EEXIST) || (is_given ? stat : lstat)(path, &status))
        return fabric_complain(path, "make");
    return fabric_check_access(path, &status, is_given);
}

void fabric_path(const struct settings *settings, char path[PATH_MAX])
{
    if (strchr(settings->fabric, '/')) {
        snprintf(path, PATH_MAX, "%s", settings->fabric);
        return;
    }
    /* Not from TMPDIR or the like: processes of different logins must agree on it. */
    snprintf(path, PATH_MAX, "%s/softhca-%u-%llu-%.64s",
             access("/dev/shm", W_OK) ? "/tmp" : "/dev/shm", geteuid(),
             (unsigned long long)network_namespace(), settings->fabric);
}

int fabric_directory(const struct settings *settings, char path[PATH_MAX])
{
    bool is_given = strchr(settings->fabric, '/');

    fabric_path(settings, path);

    /* Members can write to each other's memory, so its caller would gain its rights. */
    if (!is_given && getauxval(AT_SECURE) && geteuid() == getuid()) {
        log_error(
            "a program that is set-group-ID or has file capabilities cannot join its caller's "
            "fabric: name a shared one with 'softhca enable --fabric PATH'");
        return -EACCES;
    }

    bool is_new = !is_given && !holds_claims && access(path, F_OK);
    int error = make_directory(path, is_given);

    if (!error && is_new)
        fabric_sweep(path, strchr(strchr(path, '-') + 1, '-') + 1 - path); /* up to the user's id */
    return error;
}

static off_t cell_offset(enum claim_kind kind, uint64_t cell)
{
    return (off_t)((((uint64_t)kind << CLAIM_CELL_BITS) + (cell & LAST_CELL))
                   << CLAIM_CELL_SIZE_BITS);
}

static struct flock cells(short type, enum claim_kind kind, uint64_t first, uint64_t last,
                          int member)
{
    off_t start = cell_offset(kind, first);

    return (struct flock){
        .l_type = type, .l_start = start, .l_len = cell_offset(kind, last) - start + member + 1};
}

static int set_lock(const struct fabric *fabric, struct flock lock)
{
    if (fcntl(fabric->claims, F_SETLK, &lock) == 0)
        return 0;
    return errno == EAGAIN || errno == EACCES ? -EADDRINUSE : -errno;
}

int member_claim(const struct member *member, enum claim_kind kind, uint64_t cell)
{
    return set_lock(member->fabric, cells(F_WRLCK, kind, cell, cell, member->number));
}

void member_release(const struct member *member, enum claim_kind kind, uint64_t cell)
{
    set_lock(member->fabric, cells(F_UNLCK, kind, cell, cell, member->number));
}

/* Finds one claim in the range, and narrows the range to it. Returns its owner. */
static int find_claim(const struct fabric *fabric, enum claim_kind kind, uint64_t *first,
                      uint64_t *last)
{
    struct flock lock = cells(F_WRLCK, kind, *first, *last, 0);

    if (fcntl(fabric->claims, F_GETLK, &lock) || lock.l_type == F_UNLCK)
        return -ENOENT;

    uint64_t end = lock.l_start + lock.l_len - 1;

    *first = (uint64_t)lock.l_start >> CLAIM_CELL_SIZE_BITS & LAST_CELL;
    *last = end >> CLAIM_CELL_SIZE_BITS & LAST_CELL;
    return (int)(end % FABRIC_MAX_MEMBERS);
}

int fabric_owner(const struct fabric *fabric, enum claim_kind kind, uint64_t first, uint64_t last)
{
    return find_claim(fabric, kind, &first, &last);
}

/* The ways to name a member's socket: by the path, by the open directory, and within that. */
enum naming { BY_PATH, BY_DESCRIPTOR, RELATIVE };

static struct sockaddr_un member_address(const struct fabric *fabric, int member,
                                         enum naming naming)
{
    struct sockaddr_un address = {.sun_family = AF_UNIX};
    size_t room = sizeof(address.sun_path);

    if (naming == RELATIVE)
        snprintf(address.sun_path, room, "%d", member);
    else if (naming == BY_DESCRIPTOR || fabric->path[0] != '/' ||
             (size_t)snprintf(address.sun_path, room, "%s/" MEMBERS "/%d", fabric->path, member) >=
                 room)
        snprintf(address.sun_path, room, "/proc/thread-self/fd/%d/%d", fabric->sockets, member);
    return address;
}

int member_listen(const struct member *member)
{
    struct sockaddr_un address = member_address(member->fabric, member->number, BY_PATH);
    int fd = unix_socket_listen(&address);

    if (fd >= 0)
        chmod(address.sun_path, MEMBER_MODE);
    return fd;
}

/* setuid() may have closed the path to us, and chroot() may have taken /proc away too. */
int fabric_call(const struct fabric *fabric, int member, pid_t *process)
{
    int fd = -ENOENT;

    for (enum naming naming = BY_PATH; naming <= RELATIVE && (fd == -ENOENT || fd == -EACCES);
         naming++) {
        struct sockaddr_un address = member_address(fabric, member, naming);

        fd = naming == RELATIVE ? unix_socket_connect_in(fabric->sockets, &address, process)
                                : unix_socket_connect(&address, process);
    }
    return fd;
}

void fabric_knock(const char *path, int member)
{
    struct fabric fabric;
    pid_t process;

    snprintf(fabric.path, sizeof(fabric.path), "%s/" MEMBERS, path);
    fabric.sockets = descriptor_keep(open(fabric.path, O_PATH | O_DIRECTORY | O_CLOEXEC));
    fabric.path[strlen(path)] = '\0';

    int door = fabric_call(&fabric, member, &process);

    descriptor_close(MAX(door, -1));
    descriptor_close(fabric.sockets);
}

static uint64_t tables_cell(int member, int fd, unsigned shard)
{
    return ((uint64_t)member * TABLES_FDS + fd) * MAX_SHARDS + shard;
}

void member_show_tables(const struct member *member, int fd, unsigned shard)
{
    if (fd < TABLES_FDS)
        member_claim(member, CLAIM_TABLES, tables_cell(member->number, fd, shard));
}

int fabric_find_tables(const struct fabric *fabric, int member, unsigned *shard)
{
    uint64_t first = tables_cell(member, 0, 0), last = tables_cell(member + 1, 0, 0) - 1;

    if (find_claim(fabric, CLAIM_TABLES, &first, &last) < 0)
        return -ENOENT;
    *shard = first % MAX_SHARDS;
    return (int)(first / MAX_SHARDS % TABLES_FDS);
}

static int open_members(const struct fabric *fabric)
{
    if (fabric_make_directory(fabric->directory, MEMBERS, MEMBERS_MODE))
        return -1;
    return descriptor_keep(
        openat(fabric->directory, MEMBERS, O_PATH | O_DIRECTORY | O_CLOEXEC | O_NOFOLLOW));
}

static int open_file(const struct fabric *fabric, const char *name)
{
    return descriptor_keep(fabric_open_file(fabric->directory, name, O_RDWR | O_CREAT | O_CLOEXEC));
}

static int check_layout(struct fabric *fabric)
{
    if (fabric_owner(fabric, CLAIM_LAYOUT, 0, FABRIC_LAYOUT - 1) < 0 &&
        fabric_owner(fabric, CLAIM_LAYOUT, FABRIC_LAYOUT + 1, LAST_CELL) < 0)
        return 0;
    log_error("the fabric %s is in use by another version of softhca, whose shared memory differs; "
              "use one version, or choose another --fabric",
              fabric->path);
    return -EPROTO;
}

static bool is_our_member(const struct fabric *fabric, int number)
{
    list_for_each (node, &fabric->members)
        if (container_of(node, struct member, node)->number == number)
            return true;
    return false;
}

static int take_member_number(struct fabric *fabric, struct member *member)
{
    unsigned start = atomic_fetch_add(&fabric->residence.table->next_member, 1);

    for (unsigned tried = 0; tried < FABRIC_MAX_MEMBERS; tried++) {
        member->number = (int)(tried < MEMBER_ROTATION ? (start + tried) % MEMBER_ROTATION : tried);

        int error = is_our_member(fabric, member->number)
                        ? -EADDRINUSE
                        : member_claim(member, CLAIM_MEMBER, member->number);

        if (error != -EADDRINUSE)
            return error;
    }
    log_error("the fabric %s is full: it has %d processes", fabric->path, FABRIC_MAX_MEMBERS);
    return -ENOSPC;
}

bool member_is_first(const struct member *member)
{
    for (int other = -1;
         (other = fabric_next_member(member->fabric, other, NULL)) >= 0 && other < member->number;)
        if (residence_has_member(&member->fabric->residence, other))
            return false;
    return true;
}

static bool is_at_its_path(const struct fabric *fabric)
{
    struct stat opened, named;

    return !fstat(fabric->directory, &opened) && !stat(fabric->path, &named) &&
           opened.st_dev == named.st_dev && opened.st_ino == named.st_ino;
}

/* Our lock on the layout's byte keeps a sweep away. Returns 0, or -ENOENT if one came first. */
static int open_and_hold(struct fabric *fabric)
{
    holds_claims = true;
    fabric->directory = descriptor_keep(open(fabric->path, O_PATH | O_DIRECTORY | O_CLOEXEC));
    if (fabric->directory < 0 || (fabric->claims = open_file(fabric, FABRIC_CLAIMS_FILE)) < 0 ||
        (fabric->sockets = open_members(fabric)) < 0)
        return -errno;

    int error = set_lock(fabric, cells(F_RDLCK, CLAIM_LAYOUT, FABRIC_LAYOUT, FABRIC_LAYOUT, 0));

    return error == -EADDRINUSE || (!error && !is_at_its_path(fabric)) ? -ENOENT : error;
}

static void clear(struct fabric *fabric)
{
    *fabric = (struct fabric){.directory = -1, .sockets = -1, .claims = -1, .residence.fd = -1};
    list_init(&fabric->members);
}

int fabric_open(struct fabric *fabric, const struct settings *settings)
{
    clear(fabric);
    for (int waits = 0;; waits++) {
        int error = fabric_directory(settings, fabric->path);

        if (error)
            return error;
        if (!(error = open_and_hold(fabric)))
            return check_layout(fabric);
        errno = -error;
        if (error != -ENOENT || waits == SWEEP_WAITS)
            return fabric_complain(fabric->path, "open");
        fabric_close(fabric);
        nap(MILLISECOND);
    }
}

int fabric_next_member(const struct fabric *fabric, int after, pid_t *process)
{
    for (int member = after + 1; fabric_owner(fabric, CLAIM_MEMBER, member, LAST_CELL) >= 0;
         member++) {
        struct flock lock = cells(F_WRLCK, CLAIM_MEMBER, member, member, 0);

        if (fcntl(fabric->claims, F_GETLK, &lock) || lock.l_type == F_UNLCK)
            continue;
        if (process)
            *process = lock.l_pid;
        return member;
    }
    return -ENOENT;
}

int fabric_join(struct fabric *fabric, const struct settings *settings, struct member *member,
                uint64_t random)
{
    struct residence *residence = &fabric->residence;
    int error = residence->table ? 0 : residence_open(residence, settings, false);

    *member = (struct member){.fabric = fabric, .life = roster_life(random)};
    if (error || (error = take_member_number(fabric, member)))
        return error;
    residence->table->member_nodes[member->number] = residence->node;
    if (!(member->counters = member_map_counters(member, residence->node))) {
        error = fabric_complain(fabric->path, "write to");
        member_release(member, CLAIM_MEMBER, member->number);
        return error;
    }
    list_append(&fabric->members, &member->node);
    return 0;
}

void fabric_note_use(const struct fabric *fabric)
{
    utimensat(AT_FDCWD, fabric->path, NULL, 0);
}

void fabric_close(struct fabric *fabric)
{
    list_for_each (node, &fabric->members)
        counters_unmap(container_of(node, struct member, node)->counters);
    residence_close(&fabric->residence);
    descriptor_close(fabric->claims);
    descriptor_close(fabric->sockets);
    descriptor_close(fabric->directory);
    clear(fabric);
}
