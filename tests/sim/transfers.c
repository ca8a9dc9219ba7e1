/* Random programs that move data, and change or tear down their QPs in mid-flight. */
#include "sim.h"

static struct request requests[MAX_ENDS][MAX_REQUESTS];
static struct buffer receives[MAX_ENDS][MAX_REQUESTS];
static bool makes_mistakes;

static void modify(struct end *end, enum hca_qp_state to, const struct hca_qp_attributes *values)
{
    uint32_t required, optional;

    trace("QP %#x moves to %s", qpn_of(end), hca_qp_state_name(to));
    hca_qp_transition(end->type, hca_qp_state(&end->qp), to, &required, &optional);
    if (to == HCA_SQD)
        required |= HCA_ATTR_NOTIFY_DRAINED;
    REQUIRE(hca_qp_modify(&end->qp, to, values, required) == 0, "a legal transition is refused");
    node_wake(end->node);
}

static void post_send(struct end *end, bool is_last);

/* The peer is not ready yet, and drops these. */
static void send_too_early(struct end *end)
{
    for (uint32_t count = 1 + below(4); count; count--)
        post_send(end, false);
    network_run(below(one_in(2) ? wire_timeout(sim.timeout) : 20 * MICROSECOND));
}

static void open_end(struct end *end, struct hca_qp_attributes values)
{
    struct hca_qp_config config = {&end->shared, end->type, qpn_of(end), PD, values.mtu, 0, false};

    REQUIRE(hca_qp_init(&end->node->hca, &end->qp, &config) == 0, "a QP cannot be made");
    end->requests = requests[end - sim.ends];
    end->receives = receives[end - sim.ends];
    end->word_key =
        node_add_key(end->peer->node, HCA_KEY_REGION, (uintptr_t)&end->word, 8, HCA_REMOTE_ATOMIC)
            ->key;
    values.path = end->path = network_path(end->node, end->peer->node);
    values.peer_qpn = qpn_of(end->peer);
    modify(end, HCA_INIT, &values);
    if (end > end->peer && one_in(4))
        send_too_early(end->peer);
    modify(end, HCA_RTR, &values);
    hca_qp_set_route(&end->qp, sim.is_local || one_in(4)
                                   ? &end->peer->node->route
                                   : &end->node->shared_ways[end->peer->node - sim.nodes]);
    if (end->type != HCA_XRC_RECEIVE)
        modify(end, HCA_RTS, &values);
}

static void open_connection(void)
{
    static const enum hca_qp_type types[] = {HCA_RC, HCA_RC, HCA_RC,      HCA_RC,
                                             HCA_UC, HCA_UD, HCA_XRC_SEND};
    struct end *a = &sim.ends[sim.end_count++], *b = &sim.ends[sim.end_count++];
    enum hca_qp_type type = types[below(ARRAY_SIZE(types))];
    struct hca_qp_attributes values = {
        .pkey = WIRE_DEFAULT_PKEY,
        .access = HCA_REMOTE_ACCESS,
        .timeout = sim.timeout,
        .retry_count = 7,
        .rnr_retry = HCA_RNR_RETRY_FOREVER,
    };

    *a = (struct end){.peer = b, .type = type};
    *b = (struct end){.peer = a, .type = type == HCA_XRC_SEND ? HCA_XRC_RECEIVE : type};
    a->node = &sim.nodes[below(NODES)];
    b->node = &sim.nodes[below(NODES)];
    values.mtu = SMALLEST_MTU << (sim.is_local ? below(5) : below(2));
    values.rnr_timer = 5 + below(8);
    values.requester_depth = values.responder_depth = 1 << below(5);
    values.send_psn = values.receive_psn = one_in(2) ? -below(100) : below(1 << 24);
    open_end(a, values);
    open_end(b, values);
}

/* Posts the receive for the oldest message that has none. Returns false if there is none. */
static bool post_receive(struct end *end)
{
    const struct end *sender = end->peer;

    while (end->wanted < sender->posted && !takes_receive(&sender->requests[end->wanted]))
        end->wanted++;
    if (end->is_gone || end->wanted == sender->posted)
        return false;

    const struct request *message = &sender->requests[end->wanted++];
    uint32_t length = is_reliable(end) ? message->send.length : WIRE_GRH_SIZE + sim.max_length;

    length -= message->flaw == HCA_REMOTE_INVALID_REQUEST;
    end->receives[end->receives_posted++] = buffer_new(length, 1 + below(3), end->node->whole_key);
    if (hca_qp_state(&end->qp) == HCA_ERR)
        hca_qp_doorbell(&end->qp);
    return true;
}

static uint32_t draw_length(const struct end *end)
{
    uint32_t mtu = end->shared.attributes.mtu;
    uint32_t length = below(one_in(2) ? 64 : sim.max_length);

    if (one_in(4)) /* at the edge of a packet */
        length = length / mtu * mtu + below(2);
    return MIN(length, end->type == HCA_UD ? MIN(mtu, sim.max_length) : sim.max_length);
}

static void add_data(struct end *end, struct request *request, uint32_t length)
{
    struct hca_send *send = &request->send;

    send->length = length;
    request->local = buffer_new(length, length == 8 ? 1 : 1 + below(3), end->node->whole_key);
    if (send->operation == HCA_ATOMIC_WRITE || (send->operation <= HCA_WRITE && length < 32))
        send->inline_data = pattern_bytes(request->pattern);
    else if (send->operation <= HCA_WRITE)
        buffer_fill(&request->local, request->pattern);
    send->sges = request->local.sges;
    send->sge_count = request->local.count;
}

/* The peer registers exactly the range that the request needs. */
static void add_target(struct end *end, struct request *request)
{
    struct hca_send *send = &request->send;
    bool is_read = send->operation == HCA_READ;

    request->remote = buffer_new(send->length, 1, 0);
    if (is_read)
        buffer_fill(&request->remote, request->pattern);
    send->remote.address = request->remote.sges[0].address;
    request->grant = node_add_key(end->peer->node, HCA_KEY_FAST_REGION, send->remote.address,
                                  send->length, is_read ? HCA_REMOTE_READ : HCA_REMOTE_WRITE);
    send->remote.key = request->grant->key;
}

static void add_atomic(struct end *end, struct request *request)
{
    struct hca_send *send = &request->send;

    add_data(end, request, 8);
    send->remote.address = (uintptr_t)&end->word;
    send->remote.key = end->word_key;
    send->remote.swap_add = random_next(&sim.random);
    send->remote.compare = end->final_word + one_in(4);
    request->original = end->final_word;
    if (send->operation == HCA_FETCH_ADD)
        end->final_word += send->remote.swap_add;
    else if (send->remote.compare == end->final_word)
        end->final_word = send->remote.swap_add;
}

static void add_send(struct end *end, struct request *request, const struct request *previous)
{
    struct hca_send *send = &request->send;

    add_data(end, request, draw_length(end));
    if (end->type == HCA_UD) {
        send->datagram.path = &end->path;
        send->datagram.qpn = qpn_of(end->peer);
    }
    /* As storage protocols do: move the data, then invalidate its key with the reply. */
    if (is_reliable(end) && previous && previous->grant && one_in(2)) {
        request->victim = previous->grant;
        send->immediate = previous->grant->key;
        send->flags |= HCA_WITH_INVALIDATE | (previous->send.operation == HCA_READ ? HCA_FENCE : 0);
    } else if (one_in(3)) {
        send->flags |= HCA_WITH_IMMEDIATE;
    }
}

/* Binds a new window, or invalidates the one just bound. */
static void add_window_work(struct end *end, struct request *request,
                            const struct request *previous)
{
    struct hca_send *send = &request->send;

    if (previous && previous->send.operation == HCA_BIND_WINDOW && end->type != HCA_UC) {
        send->operation = HCA_INVALIDATE;
        request->victim = previous->victim;
        send->immediate = previous->send.immediate;
        return;
    }
    request->victim = node_add_key(end->node, HCA_KEY_WINDOW_2, 0, 0, 0);
    send->immediate = request->victim->key + 1;
    send->bind = (struct hca_bind){
        request->victim->key, send->immediate, end->node->whole_key, HCA_REMOTE_READ, 0, 1};
}

static void spoil(struct end *end, struct request *request)
{
    struct hca_send *send = &request->send;

    if (!send->length || send->operation > HCA_READ)
        return;
    if (!send->inline_data && one_in(3)) {
        for (unsigned i = 0; i < send->sge_count; i++)
            request->local.sges[i].key++;
        request->flaw = HCA_LOCAL_PROTECTION_ERROR;
    } else if (request->grant) {
        if (one_in(2))
            request->grant->length--;
        else
            request->grant->access ^= HCA_REMOTE_READ | HCA_REMOTE_WRITE;
        request->flaw = HCA_REMOTE_ACCESS_ERROR;
    } else if (is_reliable(end)) {
        request->flaw = HCA_REMOTE_INVALID_REQUEST; /* its receive will be too short */
    }
    request->must_fail = request->flaw;
    if (is_reliable(end))
        injected_status(end);
}

static enum hca_operation draw_operation(const struct end *end)
{
    static const enum hca_operation operations[] = {
        HCA_SEND, HCA_SEND, HCA_WRITE,     HCA_WRITE,        HCA_BIND_WINDOW,
        HCA_READ, HCA_READ, HCA_FETCH_ADD, HCA_COMPARE_SWAP, HCA_ATOMIC_WRITE,
    };

    return operations[below(is_reliable(end)      ? ARRAY_SIZE(operations)
                            : end->type == HCA_UC ? 5
                                                  : 1)];
}

static void post_send(struct end *end, bool is_last)
{
    if (end->is_gone || end->type == HCA_XRC_RECEIVE || end->posted + !is_last >= MAX_REQUESTS)
        return;

    struct request *request = &end->requests[end->posted];
    const struct request *previous = end->posted ? request - 1 : NULL;
    struct hca_send *send = &request->send;

    *request = (struct request){.send.srq_number = qpn_of(end->peer)};
    request->pattern = random_next(&sim.random);
    send->immediate = request->pattern >> 32;
    send->operation = draw_operation(end);
    send->flags = is_last || !one_in(4) ? HCA_SIGNALED : 0;
    send->flags |= one_in(16) ? HCA_FENCE : 0;
    if (send->operation == HCA_SEND) {
        add_send(end, request, previous);
    } else if (send->operation == HCA_BIND_WINDOW) {
        add_window_work(end, request, previous);
    } else if (send->operation == HCA_FETCH_ADD || send->operation == HCA_COMPARE_SWAP) {
        add_atomic(end, request);
    } else {
        add_data(end, request, send->operation == HCA_ATOMIC_WRITE ? 8 : draw_length(end));
        add_target(end, request);
        send->flags |= send->operation == HCA_WRITE && one_in(3) ? HCA_WITH_IMMEDIATE : 0;
    }
    send->flags |= takes_receive(request) && one_in(4) ? HCA_SOLICITED : 0;
    if (makes_mistakes && one_in(24))
        spoil(end, request);
    trace("QP %#x posts %s %u: %u bytes, flags %#x, flaw %d", qpn_of(end),
          hca_operation_name(send->operation), end->posted, send->length, send->flags,
          request->flaw);
    end->posted++;
    if (!one_in(5))
        post_receive(end->peer);
    hca_qp_post(&end->qp, end->posted - 1, send);
    node_wake(end->node);
}

static void resume(struct end *end)
{
    enum hca_qp_state state = hca_qp_state(&end->qp);

    if (state != HCA_SQD && state != HCA_SQE)
        return;
    end->is_flushing = end->awaits_drain = false;
    modify(end, HCA_RTS, NULL);
}

static void revoke_a_target(struct end *end)
{
    struct request *request = end->posted ? &end->requests[below(end->posted)] : NULL;

    if (!request || !request->grant || request->flaw)
        return;
    trace("QP %#x loses the target of request %td", qpn_of(end), request - end->requests);
    request->flaw = HCA_REMOTE_ACCESS_ERROR;
    injected_status(end);
    model_close_grant(end, request);
}

static void tear_down(struct end *end)
{
    injected_status(end);
    modify(end, one_in(2) ? HCA_ERR : HCA_RESET, NULL);
    if (hca_qp_state(&end->qp) == HCA_RESET)
        model_forget(end);
    /* That alone shuts the peer out, though its keys stay valid. */
    for (uint32_t i = 0; i < end->peer->posted; i++)
        model_reuse_target(&end->peer->requests[i]);
}

static void take_action(struct end *end)
{
    uint32_t choice = below(100);

    if (end->is_gone)
        return;
    if (choice < 60) {
        for (uint32_t burst = one_in(6) ? below(8) : 1; burst; burst--)
            post_send(end, false);
    } else if (choice < 80) {
        post_receive(end);
    } else if (choice < 82) {
        node_change_way(end->node);
    } else if (choice < 90) {
        resume(end);
    } else if (choice < 94 && hca_qp_state(&end->qp) == HCA_RTS) {
        end->awaits_drain = true;
        modify(end, HCA_SQD, &(struct hca_qp_attributes){.notify_drained = true});
    } else if (choice < 97 && makes_mistakes) {
        revoke_a_target(end);
    } else if (choice < 99 && makes_mistakes) {
        tear_down(end);
    } else if (choice == 99 && sim.end_count < MAX_ENDS) {
        open_connection();
    }
}

static void settle(void)
{
    for (struct end *end = sim.ends; end < sim.ends + sim.end_count; end++)
        while (post_receive(end))
            continue;
    network_run(TIME_NEVER);
}

static void finish(void)
{
    struct end *const last = sim.ends + sim.end_count;

    settle();
    for (struct end *end = sim.ends; end < last; end++) {
        REQUIRE(!end->awaits_drain || hca_qp_state(&end->qp) != HCA_SQD, "a QP never drains");
        resume(end);
        post_send(end, true); /* its completion stands for the unsignaled ones */
    }
    settle();
    for (struct end *end = sim.ends; end < last; end++) {
        if (!end->is_gone) {
            model_check_quiet(end);
            model_forget(end);
        }
        model_check_word(end);
        for (uint32_t i = 0; i < end->posted; i++)
            model_close_grant(end, &end->requests[i]);
    }
    for (struct end *end = sim.ends; end < last; end++)
        hca_qp_destroy(&end->qp);
    network_run(TIME_NEVER);
    buffers_finish();
}

void run_transfers(void)
{
    sim.is_local = one_in(3);
    sim.is_harsh = !sim.is_local && one_in(8);
    sim.timeout = 8 + below(7);
    sim.max_length = one_in(6) ? 10000 : 1500;
    if (sim.is_local && one_in(3))
        sim.max_length = one_in(24) ? 400000 : 80000;
    makes_mistakes = one_in(3);
    trace("%s ways, timeout %u", sim.is_local ? "local" : "lossy", sim.timeout);

    /* Seven retries outlast a storm of three timeouts, so no request may fail of it. */
    uint64_t timeout = wire_timeout(sim.timeout);
    uint32_t pause = (300 * MICROSECOND) >> below(8);

    network_start((sim.is_harsh ? 40 : 3) * timeout,
                  sim.is_local ? 20 * timeout : MIN(timeout / 2, 2 * MILLISECOND));
    for (int i = 0; i < NODES; i++)
        node_start(&sim.nodes[i]);
    for (uint32_t count = 1 + one_in(3); count; count--)
        open_connection();
    for (uint32_t actions = 4 + below(40); actions; actions--) {
        take_action(&sim.ends[below(sim.end_count)]);
        network_run(below(pause));
    }
    finish();
    for (int i = 0; i < NODES; i++)
        node_stop(&sim.nodes[i]);
}
