#include "base/intervals.h"

/* Its address, well mixed, serves as a node's random priority. */
static uint64_t priority(const struct interval *node)
{
    uint64_t bits = (uintptr_t)node * 0x9e3779b97f4a7c15;

    return (bits ^ bits >> 32) * 0xd6e8feb86659fd93;
}

static bool is_before(const struct interval *a, const struct interval *b)
{
    return a->start != b->start ? a->start < b->start : (uintptr_t)a < (uintptr_t)b;
}

static struct interval *update(struct interval *node)
{
    node->reach = node->end;
    if (node->left)
        node->reach = MAX(node->reach, node->left->reach);
    if (node->right)
        node->reach = MAX(node->reach, node->right->reach);
    return node;
}

static void split(struct interval *tree, const struct interval *at, struct interval **before,
                  struct interval **after)
{
    if (!tree) {
        *before = *after = NULL;
    } else if (is_before(tree, at)) {
        split(tree->right, at, &tree->right, after);
        *before = update(tree);
    } else {
        split(tree->left, at, before, &tree->left);
        *after = update(tree);
    }
}

static struct interval *join(struct interval *before, struct interval *after)
{
    if (!before || !after)
        return before ?: after;
    if (priority(before) > priority(after)) {
        before->right = join(before->right, after);
        return update(before);
    }
    after->left = join(before, after->left);
    return update(after);
}

static struct interval *with(struct interval *tree, struct interval *node)
{
    if (!tree || priority(node) > priority(tree)) {
        split(tree, node, &node->left, &node->right);
        return update(node);
    }
    if (is_before(node, tree))
        tree->left = with(tree->left, node);
    else
        tree->right = with(tree->right, node);
    return update(tree);
}

static struct interval *without(struct interval *tree, const struct interval *node)
{
    if (tree == node)
        return join(tree->left, tree->right);
    if (is_before(node, tree))
        tree->left = without(tree->left, node);
    else
        tree->right = without(tree->right, node);
    return update(tree);
}

void intervals_add(struct intervals *set, struct interval *interval)
{
    set->root = with(set->root, interval);
}

void intervals_remove(struct intervals *set, struct interval *interval)
{
    set->root = without(set->root, interval);
}

static struct interval *search(struct interval *tree, const struct interval *after, uint64_t start,
                               uint64_t end)
{
    for (; tree && tree->reach > start; tree = tree->right) {
        if (after && !is_before(after, tree))
            continue;

        struct interval *found = search(tree->left, after, start, end);

        if (found || tree->start >= end)
            return found;
        if (tree->end > start)
            return tree;
    }
    return NULL;
}

struct interval *intervals_next(const struct intervals *set, const struct interval *after,
                                uint64_t start, uint64_t end)
{
    return start < end ? search(set->root, after, start, end) : NULL;
}

uint64_t intervals_find_gap(const struct intervals *set, uint64_t *start, uint64_t end)
{
    const struct interval *next;

    while ((next = intervals_first(set, *start, end)) && next->start <= *start)
        *start = next->end;
    return *start >= end ? 0 : next ? next->start : end;
}
