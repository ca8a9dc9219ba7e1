/* What a program may rely on. It sees completions, events and memory, and no packet or PSN. */
#include "sim.h"

static bool is_atomic(const struct request *request)
{
    return request->send.operation == HCA_FETCH_ADD || request->send.operation == HCA_COMPARE_SWAP;
}

static bool has_landed(const struct request *request)
{
    return buffer_holds(&request->remote, 0, request->remote.length, request->pattern);
}

/* The peer uses a request's target for something else. */
void model_reuse_target(struct request *request)
{
    if (!request->grant)
        return;
    request->grant = NULL;
    if (request->must_fail && request->send.operation != HCA_READ)
        REQUIRE(buffer_is_blank(&request->remote), "a WRITE that is refused changed memory");
    REQUIRE(buffer_holds_part(&request->remote, request->pattern), "a target holds foreign bytes");
    buffer_blank(&request->remote);
}

void model_close_grant(struct end *end, struct request *request)
{
    if (request->grant)
        hca_key_withdraw(&end->peer->node->hca, request->grant);
    model_reuse_target(request);
}

static void check_success(struct end *end, struct request *request)
{
    const struct hca_send *send = &request->send;

    REQUIRE(!end->is_flushing, "a request succeeds after one that failed");
    REQUIRE(!request->must_fail ||
                (!is_reliable(end) && request->flaw != HCA_LOCAL_PROTECTION_ERROR),
            "a flawed request succeeds");
    if (send->operation == HCA_BIND_WINDOW || send->operation == HCA_INVALIDATE)
        REQUIRE(request->victim->key == send->immediate, "a window was not bound");
    if (send->operation == HCA_INVALIDATE)
        REQUIRE(!request->victim->valid, "an invalidated key is valid");
    if (!is_reliable(end))
        return;

    REQUIRE(!takes_receive(request) || request->is_delivered, "a message completes undelivered");
    if (is_atomic(request))
        REQUIRE(memcmp((void *)(uintptr_t)request->local.sges[0].address, &request->original, 8) ==
                    0,
                "an atomic returns the wrong value");
    else if (send->operation == HCA_READ)
        REQUIRE(buffer_holds(&request->local, 0, send->length, request->pattern),
                "a READ returns the wrong data");
    else if (request->grant)
        REQUIRE(has_landed(request), "a WRITE completes without its data");
    model_close_grant(end, request);
}

static void check_failure(struct end *end, const struct request *request, enum hca_status status)
{
    bool may_time_out = is_reliable(end) && (end->is_doomed || sim.is_harsh);

    sim.tally.failed_requests++;
    if (status == HCA_FLUSHED)
        REQUIRE(end->is_flushing || end->is_doomed, "a request is flushed for no reason");
    else
        REQUIRE(!end->is_flushing &&
                    (status == request->flaw || (status == HCA_RETRIES_EXCEEDED && may_time_out)),
                "QP %#x: a request fails with \"%s\"", qpn_of(end), hca_status_name(status));
    end->is_flushing = true;
    if (is_reliable(end))
        injected_status(end);
}

static void complete_send(struct end *end, const struct hca_completion *completion)
{
    REQUIRE(completion->index >= end->completed && completion->index < end->posted,
            "request %u completes twice, or was never posted", completion->index);
    while (end->completed <= completion->index) {
        bool is_named = end->completed == completion->index;
        struct request *request = &end->requests[end->completed++];

        if (is_named && completion->status) {
            check_failure(end, request, completion->status);
        } else {
            REQUIRE(is_named == !!(request->send.flags & HCA_SIGNALED),
                    "request %u completes against its signal flag", end->completed - 1);
            check_success(end, request);
        }
        buffer_blank(&request->local);
    }
}

static bool matches(const struct end *end, const struct request *request,
                    const struct hca_completion *completion)
{
    const struct hca_send *send = &request->send;
    uint32_t header = end->type == HCA_UD ? WIRE_GRH_SIZE : 0;
    uint8_t flags = send->flags & (HCA_WITH_IMMEDIATE | HCA_WITH_INVALIDATE | HCA_SOLICITED);

    if (!takes_receive(request) || completion->length != header + send->length ||
        completion->flags != flags ||
        ((flags & ~HCA_SOLICITED) && completion->immediate != send->immediate))
        return false;
    if (send->operation == HCA_WRITE)
        return completion->operation == HCA_RECEIVE_WRITE &&
               (!request->grant || has_landed(request));
    return completion->operation == HCA_RECEIVE &&
           buffer_holds(&end->receives[completion->index], header, send->length, request->pattern);
}

/* A reliable receive takes the oldest message, and only after every WRITE before that. */
static void check_reliable_delivery(struct end *end, const struct hca_completion *completion)
{
    for (struct request *request = end->peer->requests;; request++) {
        REQUIRE(request < end->peer->requests + end->peer->posted, "a message arrives twice");
        /* A READ's own buffer is first touched by its response. */
        REQUIRE(!request->must_fail || (request->send.operation == HCA_READ &&
                                        request->flaw == HCA_LOCAL_PROTECTION_ERROR),
                "a message arrives despite a flawed request");
        if (request->grant && request->send.operation == HCA_WRITE)
            REQUIRE(has_landed(request), "a message overtakes a WRITE");
        if (!takes_receive(request) || request->is_delivered)
            continue;
        REQUIRE(matches(end, request, completion), "a message arrives changed, or out of order");
        REQUIRE(!request->victim || !request->victim->valid, "an invalidated key is valid");
        request->is_delivered = true;
        return;
    }
}

/* An unreliable one takes any message, but whole. */
static void check_unreliable_delivery(struct end *end, const struct hca_completion *completion)
{
    bool is_known = false;

    for (uint32_t i = 0; i < end->peer->posted && !is_known; i++)
        is_known = matches(end, &end->peer->requests[i], completion);
    REQUIRE(is_known, "a message arrives that nobody sent");
}

static void complete_receive(struct end *end, const struct hca_completion *completion)
{
    REQUIRE(completion->index == end->receives_completed++, "receives complete out of order");
    if (completion->status)
        REQUIRE(end->is_doomed, "a receive fails with \"%s\"", hca_status_name(completion->status));
    else if (is_reliable(end))
        check_reliable_delivery(end, completion);
    else
        check_unreliable_delivery(end, completion);
    buffer_blank(&end->receives[completion->index]);
}

void model_complete(struct hca_qp *qp, const struct hca_completion *completion)
{
    struct end *end = end_of(qp);

    trace("QP %#x completes %s %u: %s", qpn_of(end), hca_operation_name(completion->operation),
          completion->index, hca_status_name(completion->status));
    REQUIRE(!end->is_gone, "a QP that is gone completes something");
    sim.tally.completions++;
    DIGEST(sim.now, completion->index, completion->status, completion->operation, completion->flags,
           completion->length, completion->immediate);
    if (hca_is_receive(completion))
        complete_receive(end, completion);
    else
        complete_send(end, completion);
}

void model_event(struct hca_qp *qp, enum hca_event event)
{
    struct end *end = end_of(qp);

    trace("QP %#x reports %s", qpn_of(end), hca_event_name(event));
    if (event == HCA_EVENT_DRAINED) {
        REQUIRE(end->awaits_drain, "a QP drains unasked");
        end->awaits_drain = false;
    } else if (event != HCA_EVENT_ESTABLISHED) {
        REQUIRE(end->is_doomed, "a sound QP reports \"%s\"", hca_event_name(event));
    }
}

/* After a reset, the program has all its buffers back. */
void model_forget(struct end *end)
{
    end->is_gone = true;
    for (uint32_t i = end->completed; i < end->posted; i++)
        buffer_blank(&end->requests[i].local);
    for (uint32_t i = end->receives_completed; i < end->receives_posted; i++)
        buffer_blank(&end->receives[i]);
}

/* Once nothing is left to happen. */
void model_check_quiet(struct end *end)
{
    enum hca_qp_state state = hca_qp_state(&end->qp);

    REQUIRE(end->completed == end->posted, "QP %#x: request %u never completes", qpn_of(end),
            end->completed);
    REQUIRE(!end->shared.owes_reply, "QP %#x owes a reply, so its peer would never retry",
            qpn_of(end));
    REQUIRE(state != HCA_ERR || end->is_doomed, "a sound QP is in error");
    if (state == HCA_ERR && end->type != HCA_XRC_RECEIVE)
        REQUIRE(end->receives_completed == end->receives_posted, "a receive is not flushed");
}

/* The word shows each atomic that completed, and of the others only the first few. */
void model_check_word(const struct end *end)
{
    bool is_explained = end->word == end->final_word;

    for (uint32_t i = 0; i < end->posted && end->is_doomed; i++)
        is_explained |= is_atomic(&end->requests[i]) && end->word == end->requests[i].original;
    REQUIRE(is_explained, "atomics left the wrong value");
}
