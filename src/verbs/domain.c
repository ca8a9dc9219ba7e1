/* Protection domains, parent domains and thread domains. */
#include "verbs/verb.h"

#include <stdlib.h>

/* A thread domain promises that one thread uses it. Its QPs get a shard to themselves. */
struct thread_domain {
    struct ibv_td ibv;
    atomic_uint users;
};

static atomic_uint pd_count;

static struct thread_domain *thread_domain_of(struct ibv_td *td)
{
    return container_of(td, struct thread_domain, ibv);
}

static struct pd *pd_of_share(struct share *share)
{
    return container_of(share, struct pd, share);
}

static void free_pd(struct share *share)
{
    struct pd *pd = pd_of_share(share);

    listing_hide(&pd->listing);
    context_of(pd->ibv.context)->users--;
    pd_count--;
    free(pd);
}

static struct pd *create_pd(struct ibv_context *context, uint32_t number)
{
    if (quota_take(&pd_count, profile()->pds, "PDs"))
        return fail_null(ENOMEM);

    struct pd *pd = calloc(1, sizeof(*pd));
    if (!pd) {
        pd_count--;
        return NULL;
    }
    pd->ibv = (struct ibv_pd){.context = context, .handle = number};
    pd->handle = handle_seen_in(&pd->ibv);
    pd->number = number;
    pd->share = (struct share){.free = free_pd, .users = &pd->users};
    pd->removals = context_of(context)->device->port.removals;
    context_of(context)->users++;
    return pd;
}

EXPORT struct ibv_pd *ibv_alloc_pd(struct ibv_context *context)
{
    static atomic_uint allocations;

    if (injected(alloc_pd, context, 0))
        return NULL;

    struct pd *pd = create_pd(context, 1 + allocations++ % (XRCD_NUMBER_BIT - 1));

    if (!pd)
        return NULL;
    share_offer(&pd->share, context, pd->number);
    listing_show(&pd->listing,
                 &(struct listed_object){.kind = LISTED_PD,
                                         .port = context_of(context)->device->port.index,
                                         .number = pd->number});
    log_call("ibv_alloc_pd: PD %u", pd->number);
    return strict_made("PD", &pd->ibv);
}

struct ibv_pd *pd_with_number(struct ibv_context *context, uint32_t number)
{
    struct share *share = share_find(free_pd, context, number);

    return share ? &pd_of_share(share)->ibv : NULL;
}

EXPORT int ibv_dealloc_pd(struct ibv_pd *ibv)
{
    struct pd *pd = pd_of(ibv);

    if (pd_check(ibv) || (!pd->is_parent && share_check(&pd->share)))
        return fail_with(ENOENT);

    unsigned users = pd->is_parent ? pd->users : share_count_users(&pd->share);

    if (users)
        return verb_result(refuse(EBUSY, "PD %u still has %u objects", pd->number, users));
    log_call("ibv_dealloc_pd: PD %u", pd->number);
    if (!pd->is_parent) {
        strict_gone(&pd_of_share(pd->share.original)->ibv);
        listing_hide(&pd_of_share(pd->share.original)->listing);
        share_destroyed(&pd->share);
        return 0;
    }
    pd_of(pd->parent.pd)->users--;
    if (pd->parent.td)
        thread_domain_of(pd->parent.td)->users--;
    free_pd(&pd->share);
    return 0;
}

EXPORT struct ibv_pd *ibv_import_pd(struct ibv_context *context, uint32_t handle)
{
    struct pd *pd = create_pd(context, handle);
    int error = pd ? share_import(&pd->share, context, handle) : -ENOMEM;

    if (error) {
        if (pd)
            free_pd(&pd->share);
        return fail_null(-error);
    }
    pd->removals = pd_of_share(pd->share.original)->removals;
    log_call("ibv_import_pd: PD %u", pd->number);
    return &pd->ibv;
}

EXPORT void ibv_unimport_pd(struct ibv_pd *pd)
{
    if (pd_of(pd)->is_parent)
        ibv_dealloc_pd(pd); /* it is only this process's wrapper */
    else
        share_give_up(&pd_of(pd)->share);
}

static struct ibv_pd *alloc_parent_domain(struct ibv_context *context,
                                          struct ibv_parent_domain_init_attr *attr)
{
    /* The last only permits something, which a device that reaches all memory does not need. */
    const uint32_t known = IBV_PARENT_DOMAIN_INIT_ATTR_ALLOCATORS |
                           IBV_PARENT_DOMAIN_INIT_ATTR_PD_CONTEXT |
                           IBV_PARENT_DOMAIN_INIT_ATTR_ALLOW_CC_UNPROTECTED_ALLOC;
    bool has_allocators = attr->comp_mask & IBV_PARENT_DOMAIN_INIT_ATTR_ALLOCATORS;

    if (profile_require(FEATURE_PARENT_DOMAINS, "parent domains") || (attr->comp_mask & ~known))
        return fail_null(EOPNOTSUPP);
    if (!attr->pd || attr->pd->context != context || (attr->td && attr->td->context != context) ||
        (has_allocators && (!attr->alloc || !attr->free)))
        return fail_null(EINVAL);

    struct pd *pd = create_pd(context, pd_of(attr->pd)->number);
    if (!pd)
        return NULL;
    pd->is_parent = true;
    pd->parent.pd = attr->pd;
    pd->parent.td = attr->td;
    pd->parent.comp_mask = attr->comp_mask;
    if (has_allocators) {
        pd->parent.alloc = attr->alloc;
        pd->parent.free = attr->free;
    }
    if (attr->comp_mask & IBV_PARENT_DOMAIN_INIT_ATTR_PD_CONTEXT)
        pd->parent.pd_context = attr->pd_context;
    pd_of(attr->pd)->users++;
    if (attr->td)
        thread_domain_of(attr->td)->users++;
    return &pd->ibv;
}

static struct ibv_td *alloc_td(struct ibv_context *context, struct ibv_td_init_attr *attr)
{
    if (profile_require(FEATURE_PARENT_DOMAINS, "thread domains"))
        return fail_null(EOPNOTSUPP);
    if (attr->comp_mask)
        return fail_null(EINVAL);

    struct thread_domain *td = calloc(1, sizeof(*td));
    if (!td)
        return NULL;
    td->ibv.context = context;
    return &td->ibv;
}

static int dealloc_td(struct ibv_td *ibv)
{
    struct thread_domain *td = thread_domain_of(ibv);

    if (td->users)
        return fail_with(EBUSY);
    free(td);
    return 0;
}

void domain_install_ops(struct verbs_context *verbs)
{
    verbs->alloc_parent_domain = alloc_parent_domain;
    verbs->alloc_td = alloc_td;
    verbs->dealloc_td = dealloc_td;
}
