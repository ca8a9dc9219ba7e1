#include "fabric/nodes.h"

#include "base/clock.h"
#include "base/descriptor.h"
#include "base/file_growth.h"
#include "base/lock.h"
#include "base/random.h"
#include "fabric/fabric.h"

#include <fcntl.h>
#include <stdio.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/utsname.h>
#include <unistd.h>

#define LOCK_NAP  (50 * MICROSECOND)
#define HEAD_SIZE offsetof(struct node_table, nodes)

uint64_t network_namespace(void)
{
    struct stat network = {0};

    stat("/proc/self/ns/net", &network);
    return network.st_ino;
}

uint64_t node_key(const struct settings *settings)
{
    return (*settings->node ? hash_bytes(settings->node, strlen(settings->node))
                            : hash_numbers(&(uint64_t){network_namespace()}, 1))
               ?: 1;
}

static int open_file(const char *path, const char *name, int flags)
{
    char full[PATH_MAX + 32];

    snprintf(full, sizeof(full), "%s/%s", path, name);
    return descriptor_keep(fabric_open_file(AT_FDCWD, full, flags | O_CLOEXEC));
}

static void *map_file(int fd, size_t size, int protection)
{
    void *mapping = mmap(NULL, size, protection, MAP_SHARED, fd, 0);

    return mapping == MAP_FAILED ? NULL : mapping;
}

/* These are locks of an open file, so another residence of this process counts as anybody's. */
static bool is_held(int fd, off_t byte)
{
    struct flock lock = {.l_type = F_WRLCK, .l_start = byte, .l_len = 1};

    return fcntl(fd, F_OFD_GETLK, &lock) == 0 && lock.l_type != F_UNLCK;
}

static int hold(const struct residence *residence, off_t byte)
{
    struct flock lock = {.l_type = F_RDLCK, .l_start = byte, .l_len = 1};

    return fcntl(residence->fd, F_OFD_SETLK, &lock) ? fabric_complain(residence->path, "lock") : 0;
}

static int check_link_layer(int fd, const char *path, enum link_layer wanted)
{
    static const char *const names[] = {[LAYER_ROCE] = "roce", [LAYER_INFINIBAND] = "infiniband"};

    if (!is_held(fd, NODES_LAYER_BYTE + !wanted))
        return 0;
    log_line("a fabric has one link layer, and %s is in use with %s, not %s; give --link-layer %s, "
             "or choose another --fabric",
             path, names[!wanted], names[wanted], names[!wanted]);
    return -EPROTO;
}

int nodes_check_link_layer(const struct settings *settings)
{
    char path[PATH_MAX];

    fabric_path(settings, path);

    int fd = open_file(path, FABRIC_NODES_FILE, O_RDONLY);
    int error = fd < 0 ? 0 : check_link_layer(fd, path, settings->link_layer);

    descriptor_close(fd);
    return error;
}

/* Processes may be in different time namespaces, so a waiter goes by its own clock alone. */
void residence_lock(const struct residence *residence)
{
    uint64_t awaited = 0, since = 0;

    for (;; nap(LOCK_NAP)) {
        uint64_t holder = residence->table->locked_at, now = clock_now();

        if (holder != awaited) {
            awaited = holder;
            since = now;
        }
        if ((!holder || now - since > SECOND) &&
            atomic_compare_exchange_strong(&residence->table->locked_at, &holder, now))
            return;
    }
}

void residence_unlock(const struct residence *residence)
{
    residence->table->locked_at = 0;
}

void residence_announce(const struct residence *residence)
{
    atomic_bool *wants_news = residence->table->wants_news;
    int saved_errno = errno, cancel_state;

    subnet_manage(residence->subnet);
    residence->subnet->changes++;
    residence_unlock(residence);
    pthread_setcancelstate(PTHREAD_CANCEL_DISABLE, &cancel_state);
    for (int member = 0; member < FABRIC_MAX_MEMBERS; member++)
        if (wants_news[member] && atomic_exchange(&wants_news[member], false))
            fabric_knock(residence->path, member);
    pthread_setcancelstate(cancel_state, NULL);
    errno = saved_errno;
}

const char *nodes_name(const struct node_table *table, unsigned node, char name[NODE_NAME_SIZE])
{
    char copy[NODE_NAME_SIZE] = "";

    if (node < nodes_count(table))
        memcpy(copy, table->nodes[node].name, sizeof(copy) - 1);
    return parse_node_name(name, copy) ? memcpy(name, "?", 2) : name;
}

int nodes_with_key(const struct node_table *table, uint64_t key)
{
    for (unsigned node = 0; node < nodes_count(table); node++)
        if (table->nodes[node].key == key)
            return (int)node;
    return -ENOENT;
}

int nodes_with_name(const struct node_table *table, const char *name)
{
    for (unsigned node = 0; node < nodes_count(table); node++)
        if (strncmp(table->nodes[node].name, name, NODE_NAME_SIZE) == 0)
            return (int)node;
    return -ENOENT;
}

static bool is_among(const struct wire_gid *address, const struct wire_gid *list, size_t count)
{
    while (count && !wire_gid_equal(&list[count - 1], address))
        count--;
    return count;
}

bool nodes_namespace_has(const struct node_table *table, unsigned node,
                         const struct wire_gid *address)
{
    return is_among(address, table->nodes[node].addresses, NODE_ADDRESSES);
}

int nodes_with_address(const struct node_table *table, const struct wire_gid *address)
{
    int found = -ENOENT;

    for (unsigned i = 0; i < nodes_count(table) && !wire_gid_is_zero(address); i++) {
        const struct node *node = &table->nodes[i];

        if ((found < 0 || node->entry > table->nodes[found].entry) &&
            (is_among(address, node->gids, NODE_GIDS) || nodes_namespace_has(table, i, address)))
            found = (int)i;
    }
    return found;
}

struct wire_gid nodes_named_address(unsigned node, unsigned device)
{
    return wire_gid_from_ipv4((uint8_t[4]){127, 2, node, 1 + device});
}

int nodes_with_named_address(const struct node_table *table, const struct wire_gid *address,
                             unsigned *device)
{
    unsigned node = address->bytes[14];

    *device = (address->bytes[15] - 1U) % MAX_DEVICES;

    struct wire_gid expected = nodes_named_address(node, *device);

    return wire_gid_equal(address, &expected) && node < nodes_count(table) &&
                   table->nodes[node].is_named
               ? (int)node
               : -ENOENT;
}

/* The node without a process that was entered longest ago, or -ENOSPC. */
static int find_deserted(const struct residence *residence, bool needs_cable)
{
    const struct node_table *table = residence->table;
    bool has_cable[UINT8_MAX + 1] = {0};
    int found = -ENOSPC;

    for (unsigned number = 1; needs_cable && number <= SUBNET_PORTS; number++)
        has_cable[residence->subnet->links[number].node] = true;
    for (unsigned i = 0; i < nodes_count(table); i++)
        if ((!needs_cable || (has_cable[i] && i != residence->node)) &&
            (found < 0 || table->nodes[i].entry < table->nodes[found].entry) &&
            !is_held(residence->fd, NODES_NODE_BYTE + i))
            found = (int)i;
    return found;
}

/* A namespace's node is called as its host is, with a number if another node has that name. */
static void name_after_host(struct node_table *table, struct node *node)
{
    char host[NODE_NAME_SIZE], name[NODE_NAME_SIZE];
    struct utsname system = {0};

    uname(&system);
    system.nodename[NODE_NAME_SIZE - 16] = '\0';
    if (parse_node_name(host, system.nodename))
        memcpy(host, "host", sizeof("host"));
    memcpy(name, host, sizeof(name));
    for (unsigned number = 2; nodes_with_name(table, name) >= 0; number++)
        snprintf(name, sizeof(name), "%.48s-%u", host, number);
    memcpy(node->name, name, sizeof(name));
}

/* Returns a cleared place in the table, or a negative errno. */
static int make_room(const struct residence *residence)
{
    int place = (int)nodes_count(residence->table);
    char records[PATH_MAX + 32];

    if (place < FABRIC_MAX_NODES) {
        errno = -file_reserve(residence->fd, 0, HEAD_SIZE + (place + 1) * sizeof(struct node));
        if (errno)
            return fabric_complain(residence->path, "write to");
        residence->table->count = place + 1;
        return place;
    }
    if ((place = find_deserted(residence, false)) < 0) {
        log_line("the fabric %s is full: it has %d nodes", residence->path, FABRIC_MAX_NODES);
        return place;
    }
    snprintf(records, sizeof(records), "%s/" FABRIC_RECORDS_FILE, residence->path, place);
    unlink(records);
    residence->table->nodes[place] = (struct node){0};
    return place;
}

static int add_node(const struct residence *residence, const struct settings *settings)
{
    struct node_table *table = residence->table;
    int place = make_room(residence);

    if (place < 0)
        return place;

    struct node *node = &table->nodes[place];
    int namesake = *settings->node ? nodes_with_name(table, settings->node) : -ENOENT;

    node->key = node_key(settings);
    node->is_named = *settings->node;
    memcpy(node->name, settings->node, sizeof(node->name));
    if (!node->is_named)
        name_after_host(table, node);
    else if (namesake >= 0)
        name_after_host(table, &table->nodes[namesake]);
    return place;
}

static int enter_node(struct residence *residence, const struct settings *settings)
{
    int node = nodes_with_key(residence->table, node_key(settings));

    if (node < 0 && (node = add_node(residence, settings)) < 0)
        return node;
    residence->node = node;
    residence->table->nodes[node].namespace = network_namespace();
    residence->table->nodes[node].entry = ++residence->table->entries;
    return hold(residence, NODES_NODE_BYTE + node);
}

static int map_subnet(struct residence *residence)
{
    int fd = open_file(residence->path, FABRIC_SUBNET_FILE, O_RDWR | O_CREAT);

    if (fd >= 0 && !(errno = -file_reserve(fd, 0, sizeof(struct subnet))))
        residence->subnet = map_file(fd, sizeof(struct subnet), PROT_READ | PROT_WRITE);
    descriptor_close(fd);
    return residence->subnet ? 0 : fabric_complain(residence->path, "write to");
}

/* A subnet that nobody uses is as the newcomer wants it. It starts again if that is different. */
static int settle_manager(const struct residence *residence, enum manager_choice choice)
{
    struct subnet *subnet = residence->subnet;
    bool is_in_use = is_held(residence->fd, NODES_LAYER_BYTE + LAYER_INFINIBAND);
    bool is_external =
        choice || !is_in_use ? choice == MANAGER_EXTERNAL : subnet->has_external_manager;

    if (subnet->is_started && is_external == subnet->has_external_manager)
        return 0;
    if (!subnet->is_started || !is_in_use) {
        subnet_start(subnet, is_external);
        subnet_manage(subnet);
        return 0;
    }
    log_line("the fabric %s is in use with --sm %s; give the same, or choose another --fabric",
             residence->path, is_external ? "internal" : "external");
    return -EPROTO;
}

static int enter(struct residence *residence, const struct settings *settings)
{
    int error = check_link_layer(residence->fd, residence->path, settings->link_layer);

    if (!error && settings->link_layer == LAYER_INFINIBAND)
        error = map_subnet(residence) ?: settle_manager(residence, settings->manager);
    return error ?: hold(residence, NODES_LAYER_BYTE + settings->link_layer) ?: enter_node(residence, settings);
}

static int map_table(struct residence *residence)
{
    residence->fd = open_file(residence->path, FABRIC_NODES_FILE, O_RDWR | O_CREAT);
    if (residence->fd >= 0 && !(errno = -file_reserve(residence->fd, 0, HEAD_SIZE)))
        residence->table =
            map_file(residence->fd, sizeof(struct node_table), PROT_READ | PROT_WRITE);
    return residence->table ? 0 : fabric_complain(residence->path, "write to");
}

int residence_open(struct residence *residence, const struct settings *settings, bool is_inherited)
{
    *residence = (struct residence){.fd = -1};

    int error = fabric_directory(settings, residence->path) ?: map_table(residence);

    if (!error) {
        residence_lock(residence);
        error = enter(residence, settings);
        if (!error)
            residence->table->nodes[residence->node].has_had_mlx5 |= settings->mlx5;
        residence_unlock(residence);
    }
    if (error) {
        residence_close(residence);
    } else if (!is_inherited) {
        madvise(residence->table, sizeof(struct node_table), MADV_DONTFORK);
        if (residence->subnet)
            madvise(residence->subnet, sizeof(struct subnet), MADV_DONTFORK);
    }
    return error;
}

void residence_close(struct residence *residence)
{
    if (residence->table)
        munmap(residence->table, sizeof(struct node_table));
    if (residence->subnet)
        munmap(residence->subnet, sizeof(struct subnet));
    descriptor_close(residence->fd);
    *residence = (struct residence){.fd = -1};
}

/* Unplugs the adapters of a node, and of those whose places in the table have gone to others. */
static void unplug(const struct residence *residence, int node)
{
    for (unsigned number = 1; number <= SUBNET_PORTS; number++) {
        const struct subnet_link *link = &residence->subnet->links[number];

        if (link->node_key && (link->node == node || link->node >= nodes_count(residence->table) ||
                               link->node_key != residence->table->nodes[link->node].key))
            subnet_unplug(residence->subnet, number);
    }
}

int residence_plug(const struct residence *residence, uint64_t guid, unsigned slot,
                   const char *device_name)
{
    struct subnet_link adapter = {.node_key = residence->table->nodes[residence->node].key,
                                  .node = residence->node,
                                  .slot = slot};
    char name[NODE_NAME_SIZE];

    snprintf(adapter.description, sizeof(adapter.description), "%.47s %.15s",
             nodes_name(residence->table, residence->node, name), device_name);
    residence_lock(residence);

    unsigned link_changes = residence->subnet->link_changes;

    unplug(residence, -1);

    int number = subnet_plug(residence->subnet, &adapter, guid);

    if (number < 0) {
        unplug(residence, find_deserted(residence, true));
        number = subnet_plug(residence->subnet, &adapter, guid);
    }
    if (residence->subnet->link_changes != link_changes)
        residence_announce(residence);
    else
        residence_unlock(residence);
    if (number < 0)
        log_line("the switch of the fabric %s is full: it has %d ports", residence->path,
                 SUBNET_PORTS);
    return number;
}

void residence_publish(const struct residence *residence, const struct wire_gid gids[NODE_GIDS],
                       const struct wire_gid addresses[NODE_ADDRESSES])
{
    struct node *node = &residence->table->nodes[residence->node];

    /* No lock: the node's processes all write the same. */
    memcpy(node->gids, gids, sizeof(node->gids));
    memcpy(node->addresses, addresses, sizeof(node->addresses));
}

int nodes_view(const char *path, const struct node_table **table)
{
    int fd = open_file(path, FABRIC_NODES_FILE, O_RDONLY);
    struct stat status;

    if (fd < 0 && errno != ENOENT)
        return fabric_complain(path, "read");

    bool is_empty = fd < 0 || fstat(fd, &status) || status.st_size < (off_t)HEAD_SIZE;

    *table = mmap(NULL, sizeof(**table), PROT_READ,
                  is_empty ? MAP_PRIVATE | MAP_ANONYMOUS : MAP_SHARED, is_empty ? -1 : fd, 0);
    descriptor_close(fd);
    return *table == MAP_FAILED ? fabric_complain(path, "read") : 0;
}

void nodes_end_view(const struct node_table *table)
{
    munmap((void *)table, sizeof(*table));
}

bool nodes_read_subnet(const char *path, struct subnet *subnet)
{
    int nodes = open_file(path, FABRIC_NODES_FILE, O_RDONLY);
    int fd = open_file(path, FABRIC_SUBNET_FILE, O_RDONLY);
    bool is_read = !is_held(nodes, NODES_LAYER_BYTE + LAYER_ROCE) &&
                   pread(fd, subnet, sizeof(*subnet), 0) == sizeof(*subnet);

    descriptor_close(fd);
    descriptor_close(nodes);
    return is_read;
}
