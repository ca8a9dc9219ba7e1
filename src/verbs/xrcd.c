/*
 * XRC domains. A domain's number is a hash of its file and device. Each process that has it open
 * claims one cell of a row that the number picks, so a domain exists while its row has a claim.
 */
#include "base/portable.h"
#include "verbs/context.h"
#include "verbs/profile.h"

#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/stat.h>

struct opened_xrcd {
    struct xrcd xrcd;
    struct host *host;
    struct list node;
};

/* Under the host's lock. A child also finds its parent's here, which it leaves alone. */
static struct list opened = {&opened, &opened};

static uint64_t first_cell(uint32_t number)
{
    return (uint64_t)(number & ~XRCD_NUMBER_BIT) * FABRIC_MAX_MEMBERS;
}

static uint64_t own_cell(const struct host *host, uint32_t number)
{
    return first_cell(number) + host->fabric.member;
}

static bool is_open_here(const struct host *host, uint32_t number)
{
    list_for_each (node, &opened) {
        const struct opened_xrcd *domain = container_of(node, struct opened_xrcd, node);

        if (domain->host == host && domain->xrcd.number == number)
            return true;
    }
    return false;
}

static bool is_open_elsewhere(const struct host *host, uint32_t number)
{
    uint64_t first = first_cell(number);

    return fabric_owner(&host->fabric, CLAIM_XRC_DOMAIN, first, first + FABRIC_MAX_MEMBERS - 1) >=
           0;
}

static void release_if_unused(struct host *host, uint32_t number)
{
    uint64_t cell = own_cell(host, number);

    if (!is_open_here(host, number))
        fabric_release(&host->fabric, CLAIM_XRC_DOMAIN, cell, cell);
}

/* Claims before it looks, so that two processes can never both pass O_EXCL. */
static int join(struct host *host, uint32_t number, int flags)
{
    uint64_t cell = own_cell(host, number);
    bool exists = is_open_here(host, number);
    int error = exists ? 0 : fabric_claim(&host->fabric, CLAIM_XRC_DOMAIN, cell, cell);

    if (error)
        return error;
    exists = exists || is_open_elsewhere(host, number);
    if (exists ? !(flags & O_EXCL) : flags & O_CREAT)
        return 0;
    release_if_unused(host, number);
    return exists ? -EEXIST : -ENOENT;
}

static int join_new(struct host *host, uint32_t *number)
{
    int error;

    do {
        *number = random_next(&host->random) | XRCD_NUMBER_BIT;
        error = join(host, *number, O_CREAT | O_EXCL);
    } while (error == -EEXIST);
    return error;
}

static int number_of_file(int fd, const struct device *device, uint32_t *number)
{
    struct statx file = {0};

    if (statx(fd, "", AT_EMPTY_PATH, STATX_INO | STATX_BTIME, &file))
        return -errno;

    /* The time of birth tells a file from a deleted one that had the same inode number. */
    char identity[128];
    int length = snprintf(identity, sizeof(identity), "%s %u:%u %llu %lld.%u", device->name,
                          file.stx_dev_major, file.stx_dev_minor, (unsigned long long)file.stx_ino,
                          (long long)file.stx_btime.tv_sec, file.stx_btime.tv_nsec);
    *number = hash_bytes(identity, length) | XRCD_NUMBER_BIT;
    return 0;
}

static struct ibv_xrcd *open_xrcd(struct ibv_context *context, struct ibv_xrcd_init_attr *attr)
{
    bool has_file = attr->fd != -1;
    uint32_t number = 0;

    if (profile_require(FEATURE_XRC, "XRC"))
        return fail_null(EOPNOTSUPP);
    if (attr->comp_mask >= IBV_XRCD_INIT_ATTR_RESERVED)
        return fail_null(EOPNOTSUPP);
    if (attr->comp_mask != (IBV_XRCD_INIT_ATTR_FD | IBV_XRCD_INIT_ATTR_OFLAGS) ||
        (!has_file && !(attr->oflags & O_CREAT)))
        return fail_null(EINVAL);

    int error = has_file ? number_of_file(attr->fd, context_of(context)->device, &number) : 0;
    if (error)
        return fail_null(-error);

    struct opened_xrcd *domain = calloc(1, sizeof(*domain));
    struct host *host = domain ? verbs_host_open() : NULL;
    if (!host) {
        free(domain);
        return NULL;
    }
    error = has_file ? join(host, number, attr->oflags) : join_new(host, &number);
    if (error) {
        host_leave(host);
        free(domain);
        return fail_null(-error);
    }
    domain->xrcd.ibv.context = context;
    domain->xrcd.number = number;
    domain->host = host;
    list_append(&opened, &domain->node);
    host_leave(host);
    context_of(context)->users++;
    return &domain->xrcd.ibv;
}

static int close_xrcd(struct ibv_xrcd *ibv)
{
    struct opened_xrcd *domain = container_of(ibv, struct opened_xrcd, xrcd.ibv);
    struct host *host = domain->host;

    if (domain->xrcd.users)
        return fail_with(EBUSY);
    context_of(ibv->context)->users--;
    if (host->is_inherited)
        return 0;
    host_enter(host);
    list_remove(&domain->node);
    release_if_unused(host, domain->xrcd.number);
    host_leave(host);
    free(domain);
    return 0;
}

void xrcd_install_ops(struct verbs_context *verbs)
{
    verbs->open_xrcd = open_xrcd;
    verbs->close_xrcd = close_xrcd;
}
