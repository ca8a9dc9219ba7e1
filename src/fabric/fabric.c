#include "fabric/fabric.h"

#include "base/descriptor.h"
#include "base/file_growth.h"
#include "base/lock.h"
#include "base/unix_socket.h"
#include "fabric/sweep.h"

#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <unistd.h>

/* Names the layout of all shared memory: the records file, the tables and the rings. */
#define FABRIC_LAYOUT 3
#define RECORDS_FILE  "records-3"

/* Open to all, for a member that changes its user. The fabric's own mode keeps strangers out. */
#define MEMBERS      "members"
#define MEMBERS_MODE 0711
#define MEMBER_MODE  0666

/* A claim starts where its first cell does, and ends `member` bytes into its last. */
#define CELL_BITS 16
#define LAST_CELL ((1ULL << CLAIM_CELL_BITS) - 1)

/* Numbers go round this many before one is used again, so that a death is known by then. */
#define MEMBER_ROTATION 64

/* The records file is this header, then each member's counters. Parts are whole pages. */
#define RECORD_SIZE 65536

struct records_header {
    atomic_uint next_member;
    atomic_uint multicast_changes;
    atomic_uint calls;
};

#define COUNTERS_SIZE (MAX_DEVICES * sizeof(struct port_counters))

#define NO_FABRIC                                                                                  \
    ((struct fabric){.directory = -1, .members = -1, .claims = -1, .records = -1, .member = -1})

/* A sweep is brief, unless its process is stopped. */
#define SWEEP_WAITS 5000

/* Then we must not sweep: closing any descriptor of our own claims file would drop them all. */
static atomic_bool holds_claims;

static int complain(const char *path, const char *doing)
{
    int error = errno;

    log_error("cannot %s the fabric %s: %s", doing, path, strerror(error));
    return -error;
}

static int make_private_directory(const char *path, bool may_be_link)
{
    struct stat status;

    if ((mkdir(path, 0700) && errno != EEXIST) || (may_be_link ? stat : lstat)(path, &status))
        return complain(path, "make");
    if (!S_ISDIR(status.st_mode) || status.st_uid != geteuid() || (status.st_mode & 077)) {
        log_error("the fabric %s must be a directory of user %u with mode 0700", path, geteuid());
        return -EACCES;
    }
    return 0;
}

void fabric_path(const struct settings *settings, char path[PATH_MAX])
{
    struct stat network = {0};

    if (strchr(settings->fabric, '/')) {
        snprintf(path, PATH_MAX, "%s", settings->fabric);
        return;
    }
    /* Not from TMPDIR or the like: processes of different logins must agree on it. */
    stat("/proc/self/ns/net", &network);
    snprintf(path, PATH_MAX, "%s/softhca-%u-%llu-%.64s",
             access("/dev/shm", W_OK) ? "/tmp" : "/dev/shm", geteuid(),
             (unsigned long long)network.st_ino, settings->fabric);
}

int fabric_directory(const struct settings *settings, char path[PATH_MAX])
{
    bool is_given = strchr(settings->fabric, '/');

    fabric_path(settings, path);

    bool is_new = !is_given && !holds_claims && access(path, F_OK);
    int error = make_private_directory(path, is_given);

    if (!error && is_new)
        fabric_sweep(path, strchr(strchr(path, '-') + 1, '-') + 1 - path); /* up to the user's id */
    return error;
}

static off_t cell_offset(enum claim_kind kind, uint64_t cell)
{
    return (off_t)((((uint64_t)kind << CLAIM_CELL_BITS) + (cell & LAST_CELL)) << CELL_BITS);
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

int fabric_claim(struct fabric *fabric, enum claim_kind kind, uint64_t first, uint64_t last)
{
    return set_lock(fabric, cells(F_WRLCK, kind, first, last, fabric->member));
}

void fabric_release(struct fabric *fabric, enum claim_kind kind, uint64_t first, uint64_t last)
{
    set_lock(fabric, cells(F_UNLCK, kind, first, last, fabric->member));
}

/* Finds one claim in the range, and narrows the range to it. Returns its owner. */
static int find_claim(const struct fabric *fabric, enum claim_kind kind, uint64_t *first,
                      uint64_t *last)
{
    struct flock lock = cells(F_WRLCK, kind, *first, *last, 0);

    if (fcntl(fabric->claims, F_GETLK, &lock) || lock.l_type == F_UNLCK)
        return -ENOENT;

    uint64_t end = lock.l_start + lock.l_len - 1;

    *first = (uint64_t)lock.l_start >> CELL_BITS & LAST_CELL;
    *last = end >> CELL_BITS & LAST_CELL;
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
        snprintf(address.sun_path, room, "/proc/thread-self/fd/%d/%d", fabric->members, member);
    return address;
}

int fabric_listen(const struct fabric *fabric)
{
    struct sockaddr_un address = member_address(fabric, fabric->member, BY_PATH);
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

        fd = naming == RELATIVE ? unix_socket_connect_in(fabric->members, &address, process)
                                : unix_socket_connect(&address, process);
    }
    return fd;
}

static uint64_t tables_cell(int member, int fd)
{
    return (uint64_t)member << 31 | fd;
}

void fabric_show_tables(struct fabric *fabric, int fd)
{
    uint64_t cell = tables_cell(fabric->member, fd);

    fabric_claim(fabric, CLAIM_TABLES, cell, cell);
}

int fabric_find_tables(const struct fabric *fabric, int member)
{
    uint64_t first = tables_cell(member, 0), last = tables_cell(member, INT_MAX);

    return find_claim(fabric, CLAIM_TABLES, &first, &last) < 0 ? -ENOENT : (int)(first & INT_MAX);
}

static int open_members(const struct fabric *fabric)
{
    if (mkdirat(fabric->directory, MEMBERS, MEMBERS_MODE) == 0)
        (void)!fchmodat(fabric->directory, MEMBERS, MEMBERS_MODE, 0); /* whatever the umask */
    return descriptor_keep(
        openat(fabric->directory, MEMBERS, O_PATH | O_DIRECTORY | O_CLOEXEC | O_NOFOLLOW));
}

static int open_file(const struct fabric *fabric, const char *name)
{
    return descriptor_keep(
        openat(fabric->directory, name, O_RDWR | O_CREAT | O_CLOEXEC | O_NOFOLLOW, 0600));
}

static void *map_record(const struct fabric *fabric, int index, size_t size)
{
    off_t offset = (off_t)index * RECORD_SIZE;

    if ((errno = -file_reserve(fabric->records, offset, (off_t)size)))
        return NULL;

    void *record = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_SHARED, fabric->records, offset);

    if (record == MAP_FAILED)
        return NULL;
    madvise(record, size, MADV_DONTFORK);
    return record;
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

static int take_member_number(struct fabric *fabric, struct records_header *header)
{
    unsigned start = atomic_fetch_add(&header->next_member, 1);

    for (unsigned tried = 0; tried < FABRIC_MAX_MEMBERS; tried++) {
        fabric->member = (int)(tried < MEMBER_ROTATION ? (start + tried) % MEMBER_ROTATION : tried);

        int error = fabric_claim(fabric, CLAIM_MEMBER, fabric->member, fabric->member);

        if (error != -EADDRINUSE)
            return error;
    }
    log_error("the fabric %s is full: it has %d processes", fabric->path, FABRIC_MAX_MEMBERS);
    return -ENOSPC;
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
        (fabric->members = open_members(fabric)) < 0)
        return -errno;

    int error = set_lock(fabric, cells(F_RDLCK, CLAIM_LAYOUT, FABRIC_LAYOUT, FABRIC_LAYOUT, 0));

    return error == -EADDRINUSE || (!error && !is_at_its_path(fabric)) ? -ENOENT : error;
}

int fabric_look(struct fabric *fabric, const struct settings *settings)
{
    *fabric = NO_FABRIC;
    for (int waits = 0;; waits++) {
        int error = fabric_directory(settings, fabric->path);

        if (error)
            return error;
        if (!(error = open_and_hold(fabric)))
            return check_layout(fabric);
        errno = -error;
        if (error != -ENOENT || waits == SWEEP_WAITS)
            return complain(fabric->path, "open");
        fabric_leave(fabric);
        nap(MILLISECOND);
    }
}

int fabric_next_member(const struct fabric *fabric, int after, pid_t *process)
{
    for (int member = after + 1; member < FABRIC_MAX_MEMBERS; member++) {
        struct flock lock = cells(F_WRLCK, CLAIM_MEMBER, member, member, 0);

        if (fcntl(fabric->claims, F_GETLK, &lock) || lock.l_type == F_UNLCK)
            continue;
        if (process)
            *process = lock.l_pid;
        return member;
    }
    return -ENOENT;
}

static int join(struct fabric *fabric, const struct settings *settings)
{
    int error = fabric_look(fabric, settings);

    if (error)
        return error;

    struct records_header *header = NULL;

    if ((fabric->records = open_file(fabric, RECORDS_FILE)) < 0 ||
        !(header = map_record(fabric, 0, sizeof(*header))))
        return complain(fabric->path, "write to");
    fabric->multicast_changes = &header->multicast_changes;
    fabric->calls = &header->calls;
    if ((error = take_member_number(fabric, header)))
        return error;
    fabric->counters = map_record(fabric, 1 + fabric->member, COUNTERS_SIZE);
    return fabric->counters ? 0 : complain(fabric->path, "write to");
}

int fabric_join(struct fabric *fabric, const struct settings *settings)
{
    int error = join(fabric, settings);

    if (error)
        fabric_leave(fabric);
    return error;
}

void fabric_note_use(const struct fabric *fabric)
{
    utimensat(AT_FDCWD, fabric->path, NULL, 0);
}

void fabric_leave(struct fabric *fabric)
{
    if (fabric->counters)
        munmap(fabric->counters, COUNTERS_SIZE);
    if (fabric->multicast_changes)
        munmap(container_of(fabric->multicast_changes, struct records_header, multicast_changes),
               sizeof(struct records_header));
    descriptor_close(fabric->records);
    descriptor_close(fabric->claims);
    descriptor_close(fabric->members);
    descriptor_close(fabric->directory);
    *fabric = NO_FABRIC;
}

void fabric_read_member_counters(const struct fabric *fabric, int member,
                                 struct port_counters counters[MAX_DEVICES])
{
    int fd = openat(fabric->directory, RECORDS_FILE, O_RDONLY | O_CLOEXEC);

    if (pread(fd, counters, COUNTERS_SIZE, (off_t)(1 + member) * RECORD_SIZE) != COUNTERS_SIZE)
        memset(counters, 0, COUNTERS_SIZE);
    if (fd >= 0)
        close(fd);
}

int fabric_read_counters(const struct settings *settings, struct port_counters totals[MAX_DEVICES])
{
    char directory[PATH_MAX], path[PATH_MAX + sizeof(RECORDS_FILE) + 1];
    struct port_counters record[MAX_DEVICES];
    int error = fabric_directory(settings, directory);

    memset(totals, 0, COUNTERS_SIZE);
    if (error)
        return error;
    snprintf(path, sizeof(path), "%s/" RECORDS_FILE, directory);

    int fd = open(path, O_RDONLY | O_CLOEXEC);

    if (fd < 0)
        return errno == ENOENT ? 0 : complain(directory, "read");
    for (off_t at = RECORD_SIZE; pread(fd, record, sizeof(record), at) == sizeof(record);
         at += RECORD_SIZE) {
        for (int device = 0; device < MAX_DEVICES; device++) {
#define X(name) totals[device].name += record[device].name;
            PORT_COUNTERS(X)
#undef X
        }
    }
    close(fd);
    return 0;
}
