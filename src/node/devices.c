#include "node/devices.h"

#include "base/bytes.h"
#include "base/descriptor.h"
#include "base/random.h"
#include "node/identity.h"
#include "wire/packet.h"

#include <errno.h>
#include <ifaddrs.h>
#include <netinet/in.h>
#include <netpacket/packet.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdio.h>
#include <sys/ioctl.h>
#include <unistd.h>

enum { LINK_LOCAL_GIDS = 0, IPV4_GIDS = DEVICE_IPV4_GIDS, OTHER_GIDS = 4, SMALLEST_MTU = 256 };

#define LARGEST_OVERHEAD (WIRE_GRH_SIZE + WIRE_UDP_SIZE + WIRE_MAX_HEADERS_SIZE + WIRE_ICRC_SIZE)
#define HAS_CARRIER      0x10000 /* IFF_LOWER_UP, from a kernel header that clashes with libc's */

/* Every possible device, so that a process that uses fewer still knows the others' addresses. */
static struct device devices[MAX_DEVICES];

/* Addresses that the first device used to have. Without --net, they still lead to it. */
static struct wire_gid former_gids[DEVICE_GIDS];
static unsigned former_count;

/* Only where the devices depend on the fabric. Otherwise its table is NULL. */
static struct residence home;

/* The namespace's, less loopback. */
static struct wire_gid all_addresses[NODE_ADDRESSES];

static bool is_named(void)
{
    return *process_settings()->node;
}

int device_find_address(const struct device *device, const struct wire_gid *ip)
{
    for (int index = 0; index < DEVICE_GIDS; index++)
        if (device->port.gids[index].protocol == WIRE_ROCE_V2 &&
            wire_gid_equal(&device->port.gids[index].gid, ip))
            return index;
    return -ENOENT;
}

static int family_of(const struct ifaddrs *entry)
{
    return entry->ifa_addr ? entry->ifa_addr->sa_family : AF_UNSPEC;
}

bool device_is_on_network(const struct device *device)
{
    return *process_settings()->net && device->port.index == 0;
}

/* An IPv4 address may have a label, such as eth0:1, in place of the interface's name. */
static bool is_of_interface(const struct ifaddrs *entry, const char *interface)
{
    size_t length = strcspn(entry->ifa_name, ":");

    return strncmp(entry->ifa_name, interface, length) == 0 && !interface[length];
}

static void set_gids(struct device *device, unsigned index, struct wire_gid gid)
{
    device->port.gids[index] =
        (struct port_gid){gid, device_is_on_network(device) ? WIRE_ROCE_V2 : WIRE_ROCE_V1};
    device->port.gids[index + 1] = (struct port_gid){gid, WIRE_ROCE_V2};
}

/* Returns false if the entry has no IP address. */
static bool read_address(const struct ifaddrs *entry, struct wire_gid *ip)
{
    const void *address = entry->ifa_addr;

    if (family_of(entry) == AF_INET)
        *ip = wire_gid_from_ipv4(&((const struct sockaddr_in *)address)->sin_addr);
    else if (family_of(entry) == AF_INET6)
        memcpy(ip, &((const struct sockaddr_in6 *)address)->sin6_addr, sizeof(*ip));
    return family_of(entry) == AF_INET || family_of(entry) == AF_INET6;
}

static void note_all_addresses(const struct ifaddrs *list)
{
    unsigned count = 0;

    memset(all_addresses, 0, sizeof(all_addresses));
    for (const struct ifaddrs *entry = list; entry && count < NODE_ADDRESSES;
         entry = entry->ifa_next)
        count += !(entry->ifa_flags & IFF_LOOPBACK) && read_address(entry, &all_addresses[count]);
}

void device_publish_addresses(const struct residence *residence)
{
    struct wire_gid gids[NODE_GIDS];

    for (size_t i = 0; i < NODE_GIDS; i++)
        gids[i] = devices[0].port.gids[2 * i].gid;
    residence_publish(residence, gids, all_addresses);
}

/* Takes the interface's MAC, its first IPv4 and link-local addresses, and then its others. */
static void take_addresses(struct device *device, const struct ifaddrs *list)
{
    unsigned next_other = OTHER_GIDS;

    for (const struct ifaddrs *entry = list; entry && !is_named(); entry = entry->ifa_next) {
        const void *address = entry->ifa_addr;
        struct wire_gid gid;
        unsigned index;

        if (!is_of_interface(entry, device->interface))
            continue;
        if (family_of(entry) == AF_PACKET) {
            memcpy(device->port.mac, ((const struct sockaddr_ll *)address)->sll_addr,
                   WIRE_MAC_SIZE);
            continue;
        }
        if (!read_address(entry, &gid))
            continue;
        if (family_of(entry) == AF_INET6)
            index = wire_gid_is_link_local(&gid) ? LINK_LOCAL_GIDS : next_other;
        else
            index = device_is_on_network(device) && device->port.gids[IPV4_GIDS].protocol
                        ? next_other
                        : IPV4_GIDS;
        if (index < DEVICE_GIDS && wire_gid_is_zero(&device->port.gids[index].gid)) {
            set_gids(device, index, gid);
            next_other += index == next_other ? 2 : 0;
        }
    }
}

/* Ranks an address, for choosing an interface. Programs expect an IPv4 address at GID 3. */
static int merit_of(const struct ifaddrs *entry)
{
    enum { NONE, IPV6_LINK_LOCAL, IPV6, IPV4_LINK_LOCAL, IPV4 };
    const void *address = entry->ifa_addr;

    if ((entry->ifa_flags & (IFF_UP | IFF_LOOPBACK)) != IFF_UP)
        return NONE;
    if (family_of(entry) == AF_INET6)
        return IN6_IS_ADDR_LINKLOCAL(&((const struct sockaddr_in6 *)address)->sin6_addr)
                   ? IPV6_LINK_LOCAL
                   : IPV6;
    if (family_of(entry) != AF_INET)
        return NONE;
    return ntohl(((const struct sockaddr_in *)address)->sin_addr.s_addr) >> 16 == (169 << 8 | 254)
               ? IPV4_LINK_LOCAL
               : IPV4;
}

/* Takes the interface of --net, or else the first with the best kind of address, or else lo. */
static void choose_interface(const struct ifaddrs *list, char interface[IF_NAMESIZE])
{
    const char *name = *process_settings()->net ? process_settings()->net : "lo";
    int best = 0;

    for (const struct ifaddrs *entry = list; entry && !*process_settings()->net;
         entry = entry->ifa_next) {
        if (merit_of(entry) > best) {
            best = merit_of(entry);
            name = entry->ifa_name;
        }
    }
    snprintf(interface, IF_NAMESIZE, "%.*s", (int)strcspn(name, ":"), name);
}

/* Makes up what the interface lacks, the same in every process of the node. */
static void complete_addresses(struct device *device)
{
    static const uint8_t no_mac[WIRE_MAC_SIZE];
    /* All of 127/8 is local, so programs can bind to these. */
    uint8_t loopback[4] = {127, device->port.index ? 1 : 0, 0,
                           device->port.index ? device->port.index : 1};

    if (memcmp(device->port.mac, no_mac, sizeof(no_mac)) == 0) {
        device->port.mac[0] = 0x02; /* locally administered */
        store_be32(device->port.mac + 1, node_key(process_settings()));
        device->port.mac[5] = device->port.index;
    }

    struct wire_gid link_local = wire_gid_link_local(device->port.mac);

    device->guid = load_be64(link_local.bytes + 8);
    if (device_is_on_network(device))
        return; /* where a made-up address would reach nobody */
    if (wire_gid_is_zero(&device->port.gids[LINK_LOCAL_GIDS].gid))
        set_gids(device, LINK_LOCAL_GIDS, link_local);
    if (wire_gid_is_zero(&device->port.gids[IPV4_GIDS].gid))
        set_gids(device, IPV4_GIDS,
                 is_named() ? nodes_named_address(home.node, device->port.index)
                            : wire_gid_from_ipv4(loopback));
}

static uint16_t mtu_on(const char *interface)
{
    struct ifreq request = {0};
    int fd = socket(AF_UNIX, SOCK_DGRAM | SOCK_CLOEXEC, 0), mtu = WIRE_MAX_MTU;

    snprintf(request.ifr_name, sizeof(request.ifr_name), "%s", interface);
    if (ioctl(fd, SIOCGIFMTU, &request) == 0)
        while (mtu > SMALLEST_MTU && mtu + LARGEST_OVERHEAD > request.ifr_mtu)
            mtu /= 2;
    descriptor_discard(fd);
    return mtu;
}

static void merge_gids(struct device *device, const struct device *fresh)
{
    for (unsigned index = 0; index < DEVICE_GIDS; index++)
        if (device_find_address(fresh, &device->port.gids[index].gid) < 0)
            device->port.gids[index] = (struct port_gid){0};

    for (unsigned index = 0; index < DEVICE_GIDS; index += 2) {
        const struct port_gid *entry = &fresh->port.gids[index];
        unsigned place = index;

        if (!entry->protocol || device_find_address(device, &entry->gid) >= 0)
            continue;
        for (unsigned other = OTHER_GIDS; other < DEVICE_GIDS && device->port.gids[place].protocol;
             other += 2)
            place = other;
        if (!device->port.gids[place].protocol)
            set_gids(device, place, entry->gid);
    }
}

static void follow_on_network(struct device *device, const struct ifaddrs *list)
{
    struct device fresh = {.port.gid_count = DEVICE_GIDS};
    unsigned flags = 0;

    /* Go by the index: a new interface of the same name is not the one that our sockets use. */
    if (!if_indextoname(device->interface_index, fresh.interface))
        list = NULL;
    for (const struct ifaddrs *entry = list; entry; entry = entry->ifa_next)
        if (strcmp(entry->ifa_name, fresh.interface) == 0)
            flags = entry->ifa_flags;
    port_set_carrier(&device->port, (flags & IFF_UP) && (flags & HAS_CARRIER));
    device->is_loopback = flags & IFF_LOOPBACK;
    if (list)
        device->port.mtu = mtu_on(fresh.interface);
    take_addresses(&fresh, list);
    merge_gids(device, &fresh);
}

/* Ends up with the addresses that a process that started now would have. The GUID stays. */
static void follow_off_network(struct device *device, const struct ifaddrs *list)
{
    struct device fresh = {.port.gid_count = DEVICE_GIDS};

    choose_interface(list, fresh.interface);
    take_addresses(&fresh, list);
    complete_addresses(&fresh);
    for (unsigned index = 0; index < DEVICE_GIDS; index += 2)
        if (device->port.gids[index].protocol &&
            device_find_address(&fresh, &device->port.gids[index].gid) < 0)
            former_gids[former_count++ % DEVICE_GIDS] = device->port.gids[index].gid;
    merge_gids(device, &fresh);
    if (strcmp(device->interface, fresh.interface) == 0)
        return;
    for (unsigned index = 0; index < MAX_DEVICES; index++) {
        memcpy(devices[index].interface, fresh.interface, sizeof(fresh.interface));
        devices[index].interface_index = if_nametoindex(fresh.interface);
    }
}

static bool follow(struct device *device, const struct ifaddrs *list)
{
    struct port_gid before[DEVICE_GIDS];

    memcpy(before, device->port.gids, sizeof(before));
    note_all_addresses(list);
    if (device_is_on_network(device))
        follow_on_network(device, list);
    else
        follow_off_network(device, list);
    return memcmp(before, device->port.gids, sizeof(before)) != 0;
}

bool device_follow_interface(void)
{
    struct ifaddrs *list;
    int saved_errno = errno, cancel_state;

    pthread_setcancelstate(PTHREAD_CANCEL_DISABLE, &cancel_state);
    descriptors_lock(); /* libc asks the kernel through sockets */

    bool has_list = getifaddrs(&list) == 0, has_changed = has_list && follow(&devices[0], list);

    descriptors_unlock();
    if (has_list)
        freeifaddrs(list);
    pthread_setcancelstate(cancel_state, NULL);
    errno = saved_errno;
    return has_changed;
}

static void put_on_network(struct device *device, const struct ifaddrs *list)
{
    if (!device->interface_index) {
        log_line("--net %s: there is no such interface; 'ip link' lists them", device->interface);
        return;
    }
    follow(device, list);
    /* Many programs use index 0 unasked, so an interface without IPv6 has IPv4 there too. */
    if (!device->port.gids[LINK_LOCAL_GIDS].protocol && device->port.gids[IPV4_GIDS].protocol)
        set_gids(device, LINK_LOCAL_GIDS, device->port.gids[IPV4_GIDS].gid);
}

/* An InfiniBand port has no MAC. Its GUID is of the node's name, so a manager's files can list it.
 */
static int cable(struct device *device)
{
    device->guid = (uint64_t)IDENTITY_VENDOR << 40 | (node_key(process_settings()) >> 28 << 4) |
                   device->port.index;
    if (device->port.index >= process_settings()->devices)
        return 0;

    int number = residence_plug(&home, device->guid, device->port.index, device->name);

    if (number > 0)
        port_attach(&device->port, home.subnet, number);
    return MIN(number, 0);
}

static int enter_node(void)
{
    const struct settings *settings = process_settings();

    if (home.table || (!*settings->node && settings->link_layer == LAYER_ROCE))
        return 0;
    return residence_open(&home, settings, true);
}

/* Returns false, with errno, after a failure that may pass. */
static bool find_devices(void)
{
    int saved_errno = errno, error = enter_node();
    struct ifaddrs *list = NULL;

    if (error) {
        errno = -error;
        return false;
    }
    if (getifaddrs(&list)) {
        if (is_shortage(errno))
            return false;
        list = NULL; /* a sandbox may refuse netlink; lo will do */
    }

    char interface[IF_NAMESIZE];

    choose_interface(list, interface);

    unsigned interface_index = if_nametoindex(interface);

    note_all_addresses(list);
    for (unsigned index = 0; !error && index < MAX_DEVICES; index++) {
        struct device *device = &devices[index];

        snprintf(device->name, sizeof(device->name), "%s%u", identity()->prefix, index);
        snprintf(device->interface, sizeof(device->interface), "%s", interface);
        device->port.index = index;
        device->interface_index = interface_index;
        device->port.mtu = WIRE_MAX_MTU;
        device->port.gid_count = DEVICE_GIDS;
        port_set_carrier(&device->port, true);
        if (index == 0)
            take_addresses(device, list);
        complete_addresses(device);
        if (home.subnet)
            error = cable(device);
    }
    if (home.table)
        device_publish_addresses(&home);
    if (device_is_on_network(&devices[0]))
        put_on_network(&devices[0], list);
    freeifaddrs(list);
    errno = error ? -error : saved_errno;
    return !error;
}

static bool has_devices(void)
{
    static atomic_bool are_found;
    int cancel_state;

    if (likely(are_found))
        return true;
    pthread_setcancelstate(PTHREAD_CANCEL_DISABLE, &cancel_state);
    descriptors_lock(); /* for libc's sockets; and no fork leaves this lock held */
    are_found = are_found || find_devices();
    descriptors_unlock();
    pthread_setcancelstate(cancel_state, NULL);
    return are_found;
}

struct device *process_devices(unsigned *count)
{
    if (!process_settings() || !has_devices())
        return NULL;
    if (device_is_on_network(&devices[0]) && !devices[0].interface_index) {
        errno = ENODEV;
        return NULL;
    }
    if (count)
        *count = process_settings()->devices;
    return devices;
}

const struct residence *process_residence(void)
{
    return &home;
}

const struct device *device_with_gid(const struct wire_gid *gid)
{
    if (!process_devices(NULL))
        return NULL;
    for (unsigned index = 0; index < MAX_DEVICES; index++)
        if (device_find_address(&devices[index], gid) >= 0)
            return &devices[index];
    for (unsigned i = 0; i < MIN(former_count, DEVICE_GIDS); i++)
        if (wire_gid_equal(&former_gids[i], gid))
            return &devices[0];
    return NULL;
}
