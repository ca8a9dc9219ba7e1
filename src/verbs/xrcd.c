/*
 * XRC domains. A domain's number is a hash of its file and device, and picks a row of claims in the
 * fabric. Each process that has the domain open claims one cell of that row. So the domain exists
 * while any cell is claimed.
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
    struct shard *shard;
    struct list node;
};

/* Under the first shard's lock. A child also finds its parent's here, which it leaves alone. */
static struct list opened = {&opened, &opened};

static uint64_t first_cell(uint32_t number)
{
    return (uint64_t)(number & ~XRCD_NUMBER_BIT) * FABRIC_MAX_MEMBERS;
}

static uint64_t own_cell(const struct shard *shard, uint32_t number)
{
    return first_cell(number) + shard->member.number;
}

static bool is_open_here(const struct shard *shard, uint32_t number)
{
    list_for_each (node, &opened) {
        const struct opened_xrcd *domain = container_of(node, struct opened_xrcd, node);

        if (domain->shard == shard && domain->xrcd.number == number)
            return true;
    }
    return false;
}

static bool is_open_elsewhere(const struct shard *shard, uint32_t number)
{
    uint64_t first = first_cell(number);

    return fabric_owner(shard->member.fabric, CLAIM_XRC_DOMAIN, first,
                        first + FABRIC_MAX_MEMBERS - 1) >= 0;
}

static void release_if_unused(struct shard *shard, uint32_t number)
{
    uint64_t cell = own_cell(shard, number);

    if (!is_open_here(shard, number))
        member_release(&shard->member, CLAIM_XRC_DOMAIN, cell);
}

/* Claims a cell before it looks for others, so that two processes can never both pass O_EXCL. */
static int join(struct shard *shard, uint32_t number, int flags)
{
    uint64_t cell = own_cell(shard, number);
    bool exists = is_open_here(shard, number);
    int error = exists ? 0 : member_claim(&shard->member, CLAIM_XRC_DOMAIN, cell);

    if (error)
        return error;
    exists = exists || is_open_elsewhere(shard, number);
    if (exists ? !(flags & O_EXCL) : flags & O_CREAT)
        return 0;
    release_if_unused(shard, number);
    return exists ? -EEXIST : -ENOENT;
}

static int join_new(struct shard *shard, uint32_t *number)
{
    int error;

    do {
        *number = random_next(&shard->random) | XRCD_NUMBER_BIT;
        error = join(shard, *number, O_CREAT | O_EXCL);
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
    struct shard *shard = domain ? verbs_shard_open() : NULL;
    if (!shard) {
        free(domain);
        return NULL;
    }
    error = has_file ? join(shard, number, attr->oflags) : join_new(shard, &number);
    if (error) {
        shard_leave(shard);
        free(domain);
        return fail_null(-error);
    }
    domain->xrcd.ibv.context = context;
    domain->xrcd.number = number;
    domain->shard = shard;
    list_append(&opened, &domain->node);
    shard_leave(shard);
    context_of(context)->users++;
    return &domain->xrcd.ibv;
}

static int close_xrcd(struct ibv_xrcd *ibv)
{
    struct opened_xrcd *domain = container_of(ibv, struct opened_xrcd, xrcd.ibv);
    struct shard *shard = domain->shard;

    if (domain->xrcd.users)
        return fail_with(EBUSY);
    context_of(ibv->context)->users--;
    if (shard->is_inherited)
        return 0;
    shard_enter(shard);
    list_remove(&domain->node);
    release_if_unused(shard, domain->xrcd.number);
    shard_leave(shard);
    free(domain);
    return 0;
}

void xrcd_install_ops(struct verbs_context *verbs)
{
    verbs->open_xrcd = open_xrcd;
    verbs->close_xrcd = close_xrcd;
}
