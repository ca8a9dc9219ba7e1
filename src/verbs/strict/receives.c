/* A receive's buffers, from its posting until its completion is polled. */
#include "verbs/strict/inside.h"

/* Buffers are often far larger than their messages, and a program writes from the start. */
#define SEALED_BYTES 512

size_t strict_receive_room(void)
{
    return is_tracking() ? sizeof(struct receive_note) : 0;
}

/* Benchmarks post one buffer many times, and do not care what is in it. */
static bool is_posted_twice(const struct receive_queue *queue, const struct receive_slot *slot)
{
    const struct hca_receive *receive = &slot->receive;
    struct range range = buffers_locate(&receive->sges[receive->sge_count - 1], receive->pd);

    for (uint32_t index = 0; index < queue->touched; index++) {
        const struct receive_slot *other = receive_slot_at(queue, index);

        for (unsigned i = 0; other != slot && receive_note_of(queue, other)->is_owned &&
                             i < other->receive.sge_count;
             i++)
            if (ranges_meet(range, buffers_locate(&other->sges[i], receive->pd))) {
                buffers_untrip(range);
                return true;
            }
    }
    return false;
}

/* Where the message goes, after any header that has a buffer of its own. */
static uintptr_t start_of(const struct receive_slot *slot)
{
    return buffers_locate(&slot->sges[slot->receive.sge_count - 1], slot->receive.pd).start;
}

void strict_receive_posted(struct receive_queue *queue, struct receive_slot *slot)
{
    checkers_give(slot);
    if (!is_tracking())
        return;

    struct receive_note *note = receive_note_of(queue, slot);
    struct site *site = site_here();

    *note = (struct receive_note){
        .site = site, .is_owned = true, .completes_late = calls_take_late_receive()};
    site->calls++;
    if (!is_strict() || !slot->receive.sge_count)
        return;
    if (!site->shares_buffers && is_scrutinised(site))
        site->shares_buffers = is_posted_twice(queue, slot);

    bool is_own = !site->shares_buffers && !turns_note_posting(start_of(slot));

    if (is_own)
        note->seal = buffers_seal(&slot->receive, SEALED_BYTES);
    buffers_take(&slot->receive, &(struct loan){slot, "a receive", slot->id, site, true,
                                                is_own && is_scrutinised(site)});
}

void receives_claimed(struct hca_qp *engine, struct receive_queue *queue, struct receive_slot *slot)
{
    struct receive_note *note = receive_note_of(queue, slot);

    if (!is_strict() || hca_qp_state(engine) == HCA_ERR || !slot->receive.sge_count)
        return;

    if (!note->site->shares_buffers) {
        bool is_explained = turns_judge(slot) || turns_are_taken_in(start_of(slot));

        turns_note_message(start_of(slot));
        overlaps_check_arrival(engine, buffers_locate(slot->sges, slot->receive.pd), note->site);
        if (!is_explained && note->seal.checksum &&
            buffers_seal_is_broken(&slot->receive, SEALED_BYTES, note->seal))
            finding_report(
                FINDING_BUFFER_IN_USE, SIDES({"posted", site_frames(note->site)}),
                "QP %#x: a message lands in the buffer of a receive with wr_id %#llx, which "
                "the program has changed since posting it",
                engine->shared->qpn, (unsigned long long)slot->id);
    }
    buffers_note_writes(&slot->receive);
}

void receives_polled(struct receive_queue *queue, struct receive_slot *slot)
{
    struct receive_note *note = receive_note_of(queue, slot);

    if (note->is_owned && is_strict()) {
        buffers_give_back(&slot->receive, slot);
        turns_judge(slot);
    }
    note->is_owned = false;
}

void strict_empty_receives(struct receive_queue *queue)
{
    for (uint32_t index = 0; is_tracking() && index < queue->touched; index++)
        receives_polled(queue, receive_slot_at(queue, index));
}
