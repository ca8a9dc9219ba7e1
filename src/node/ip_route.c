#include "node/ip_route.h"

#include "base/descriptor.h"

#include <errno.h>
#include <linux/rtnetlink.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <unistd.h>

enum { IPV4_SIZE = 4 };

struct question {
    struct nlmsghdr header;
    struct rtmsg route;
    uint8_t attributes[3 * RTA_SPACE(sizeof(struct wire_gid))];
};

static void add_attribute(struct question *question, uint16_t type, const void *data, size_t size)
{
    uint8_t *end = (uint8_t *)question + question->header.nlmsg_len;

    memcpy(end, &(struct rtattr){RTA_LENGTH(size), type}, sizeof(struct rtattr));
    memcpy(end + RTA_LENGTH(0), data, size);
    question->header.nlmsg_len += RTA_SPACE(size);
}

/* Returns the kernel's negative errno, or 0. It has answered by the time that the send returns. */
static int ask(const struct question *question)
{
    struct {
        struct nlmsghdr header;
        int error;
    } answer = {0};

    descriptors_lock();

    int fd = socket(AF_NETLINK, SOCK_RAW | SOCK_CLOEXEC, NETLINK_ROUTE);

    if (fd >= 0) {
        if (syscall(SYS_sendto, fd, question, question->header.nlmsg_len, 0, NULL, 0) > 0)
            syscall(SYS_recvfrom, fd, &answer, sizeof(answer), MSG_DONTWAIT, NULL, NULL);
        descriptor_discard(fd);
    }
    descriptors_unlock();
    return answer.header.nlmsg_type == NLMSG_ERROR ? answer.error : 0;
}

bool ip_route_is_missing(const struct device *device, const struct wire_path *path)
{
    bool is_ipv4 = wire_gid_is_ipv4(&path->remote);
    size_t size = is_ipv4 ? IPV4_SIZE : sizeof(path->remote), at = sizeof(path->remote) - size;
    uint32_t interface = device->interface_index;
    int saved_errno = errno;
    struct question question = {
        .header = {.nlmsg_len = offsetof(struct question, attributes),
                   .nlmsg_type = RTM_GETROUTE,
                   .nlmsg_flags = NLM_F_REQUEST},
        /* Without RTM_F_FIB_MATCH, IPv4 assumes that any address is on the given interface. */
        .route = {.rtm_family = is_ipv4 ? AF_INET : AF_INET6,
                  .rtm_dst_len = 8 * size,
                  .rtm_flags = RTM_F_FIB_MATCH},
    };

    add_attribute(&question, RTA_DST, path->remote.bytes + at, size);
    if (device_is_on_network(device)) {
        question.route.rtm_src_len = 8 * size;
        add_attribute(&question, RTA_SRC, path->local.bytes + at, size);
        add_attribute(&question, RTA_OIF, &interface, sizeof(interface));
    }

    int error = ask(&question);

    errno = saved_errno;
    return error == -ENETUNREACH || error == -EHOSTUNREACH || error == -EACCES;
}
