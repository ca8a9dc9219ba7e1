#include "base/checkers.h"
#include "base/descriptor.h"
#include "base/fork.h"
#include "verbs/verb.h"

static struct lock lock;
static struct list originals = {&originals, &originals};
static struct list contexts = {&contexts,
                               &contexts}; /* open ones, and the rest of their families */
static unsigned forks;

static struct share *share_at(const struct list *node)
{
    return container_of(node, struct share, node);
}

static struct context *context_at(const struct list *node)
{
    return container_of(node, struct context, family.node);
}

void share_offer(struct share *share, struct ibv_context *context, uint32_t handle)
{
    share->original = share;
    share->family = context_of(context)->family.number;
    share->handle = handle;
    list_init(&share->views);
    lock_acquire(&lock);
    list_append(&originals, &share->node);
    lock_release(&lock);
}

static struct share *find(void (*kind)(struct share *share), struct ibv_context *context,
                          uint32_t handle)
{
    list_for_each (node, &originals) {
        struct share *share = share_at(node);

        if (share->free == kind && share->handle == handle &&
            share->family == context_of(context)->family.number)
            return share;
    }
    return NULL;
}

struct share *share_find(void (*kind)(struct share *share), struct ibv_context *context,
                         uint32_t handle)
{
    lock_acquire(&lock);

    struct share *share = find(kind, context, handle);

    lock_release(&lock);
    return share;
}

int share_import(struct share *view, struct ibv_context *context, uint32_t handle)
{
    if (profile_require(FEATURE_IMPORTING, "way to import objects"))
        return -EOPNOTSUPP;
    lock_acquire(&lock);
    view->original = find(view->free, context, handle);
    if (view->original)
        list_append(&view->original->views, &view->node);
    lock_release(&lock);
    return view->original ? 0 : refuse(ENOENT, "the context has no such object as %#x", handle);
}

int share_check(const struct share *share)
{
    return share->original->is_destroyed ? refuse(ENOENT, "the object has been destroyed") : 0;
}

static unsigned users_of(const struct share *share)
{
    return share->users ? *share->users : 0;
}

unsigned share_count_users(const struct share *share)
{
    unsigned count = users_of(share->original);

    lock_acquire(&lock);
    list_for_each (node, &share->original->views)
        count += users_of(share_at(node));
    lock_release(&lock);
    return count;
}

static void give_up(struct share *share, bool is_destroyed)
{
    struct share *original = share->original;
    struct list unused;

    list_init(&unused);
    lock_acquire(&lock);
    share->is_given_up = true;
    if (is_destroyed) {
        original->is_destroyed = true;
        list_remove(&original->node);
    }
    list_for_each (node, &original->views) {
        if (share_at(node)->is_given_up && !users_of(share_at(node))) {
            list_remove(node);
            list_append(&unused, node);
        }
    }
    if (original->is_destroyed && original->is_given_up && list_is_empty(&original->views))
        list_append(&unused, &original->node);
    lock_release(&lock);
    /* Without the lock, since free() may stop the adapter. */
    for (struct list *node; (node = list_pop(&unused));)
        share_at(node)->free(share_at(node));
}

void share_give_up(struct share *share)
{
    give_up(share, false);
}

void share_destroyed(struct share *share)
{
    give_up(share, true);
}

void family_start(struct context *context)
{
    context->family.number = context->number;
    context->family.file = descriptor_identity(context->verbs.context.cmd_fd);
    lock_acquire(&lock);
    context->family.forks = forks;
    list_append(&contexts, &context->family.node);
    lock_release(&lock);
}

int family_join(struct context *context, int cmd_fd)
{
    uint64_t file = descriptor_identity(cmd_fd);

    if (!file)
        return -EBADF;
    lock_acquire(&lock);
    list_for_each (node, &contexts) {
        const struct context *other = context_at(node);

        if (other->family.file == file && other->family.forks == forks &&
            !other->family.is_closed) {
            context->family = other->family;
            context->device = other->device;
            context->verbs.context.device = other->verbs.context.device;
            list_append(&contexts, &context->family.node);
            break;
        }
    }
    lock_release(&lock);
    if (!context->device)
        return refuse(EOPNOTSUPP,
                      "descriptor %d is of no context that this process has opened and "
                      "not closed, and only those can be imported",
                      cmd_fd);
    return 0;
}

void family_leave(struct context *context, void (*end)(struct context *context))
{
    uint32_t number = context->family.number;
    bool is_last = true;
    struct list ended;

    list_init(&ended);
    lock_acquire(&lock);
    context->family.is_closed = true;
    if (!list_is_linked(&context->family.node)) /* a destructor that runs after ours closes it */
        list_append(&contexts, &context->family.node);
    list_for_each (node, &contexts)
        is_last &= context_at(node)->family.number != number || context_at(node)->family.is_closed;
    list_for_each (node, &contexts) {
        if (context_at(node)->family.number == number &&
            (is_last || (node == &context->family.node && !context->users))) {
            list_remove(node);
            list_append(&ended, node);
        }
    }
    lock_release(&lock);
    for (struct list *node; (node = list_pop(&ended));)
        end(context_at(node));
}

/* These lists would hide from Valgrind that the program has lost an object. */
__attribute__((destructor)) static void let_go(void)
{
    if (!is_on_valgrind())
        return;
    lock_acquire(&lock);
    while (list_pop(&originals) || list_pop(&contexts))
        continue;
    lock_release(&lock);
}

static void before_fork(void)
{
    lock_acquire(&lock);
}

static void in_parent(void)
{
    lock_release(&lock);
}

static void in_child(void)
{
    forks++;
    lock = (struct lock){0};
}

__attribute__((constructor)) static void watch_forks(void)
{
    fork_watch(FORK_SHARING, (struct fork_handlers){before_fork, in_parent, in_child});
}
