/* An adapter with several shards, each with its own thread, under the smallest possible face. */
#include "adapter/adapter.h"
#include "base/clock.h"
#include "memory/kinds.h"

#include <ftw.h>
#include <setjmp.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>

#include <cmocka.h>

enum { SHARDS = 3, SIZE = 100000, PD = 5, QKEY = 0x11 };

/* A QP with one send and one receive. */
struct end {
    struct shard_qp qp;
    struct shard *shard;
    struct hca_send send;
    struct hca_receive receive;
    struct hca_sge sge;
    uint32_t posted, completions;
    bool has_receive;
    enum hca_status status;
    struct hca_key *key;
    uint8_t memory[SIZE];
};

static char directory[] = "/tmp/softhca-shards-XXXXXX";
static struct favoured_lock locks[MAX_SHARDS];
static struct adapter *adapter;
static struct end ends[SHARDS];

static struct end *end_of(struct hca_qp *qp)
{
    return container_of(qp, struct end, qp.hca);
}

static const struct hca_send *send_at(struct hca_qp *qp, uint32_t index)
{
    return index < end_of(qp)->posted ? &end_of(qp)->send : NULL;
}

static const struct hca_receive *receive_at(struct hca_qp *qp, uint32_t srq_number, uint32_t index)
{
    (void)srq_number, (void)index;
    return &end_of(qp)->receive;
}

static const struct hca_receive *claim_receive(struct hca_qp *qp, uint32_t srq_number)
{
    bool has_receive = end_of(qp)->has_receive;

    end_of(qp)->has_receive = false;
    return has_receive ? receive_at(qp, srq_number, 0) : NULL;
}

static void complete(struct hca_qp *qp, const struct hca_completion *completion)
{
    end_of(qp)->completions++;
    end_of(qp)->status = completion->status;
}

static void ignore_event(struct hca_qp *qp, enum hca_event event)
{
    (void)qp, (void)event;
}

static int start_adapter(void **state)
{
    static const struct adapter_face face = {.hca = {.send_at = send_at,
                                                     .claim_receive = claim_receive,
                                                     .receive_at = receive_at,
                                                     .complete = complete,
                                                     .event = ignore_event}};
    struct adapter_config config = {
        .face = &face, .memory_kinds = memory_kinds, .locks = locks, .joins_fabric = true};

    (void)state;
    assert_non_null(mkdtemp(directory));
    setenv("SOFTHCA_FABRIC", directory, 1);
    setenv("SOFTHCA_LOG", "quiet", 1);
    config.settings = process_settings();
    config.ports[0] = &process_devices(&config.port_count)->port;
    favoured_lock_acquire(locks);
    assert_int_equal(adapter_create(&config, &adapter), 0);
    ends[0].shard = adapter->shards[0];
    adapter_widen(adapter);
    for (int i = 1; i < SHARDS; i++)
        assert_int_equal(adapter_add_shard(adapter, &ends[i].shard), 0);
    shard_leave(ends[0].shard);
    return 0;
}

static int remove_entry(const char *path, const struct stat *status, int type, struct FTW *place)
{
    (void)status, (void)type, (void)place;
    return remove(path);
}

static int remove_fabric(void **state)
{
    (void)state;
    return nftw(directory, remove_entry, 1, FTW_DEPTH | FTW_PHYS);
}

static struct wire_path path_to_self(void)
{
    struct wire_path path = {.hop_limit = 1};

    assert_int_equal(port_start_path(adapter->config.ports[0], DEVICE_IPV4_GIDS + 1, &path), 0);
    path.remote = path.local;
    return path;
}

/* Every key is made on the first shard, and works on all. */
static void create(struct end *end, enum hca_qp_type type)
{
    shard_enter_all(end->shard);
    assert_int_equal(
        shard_qp_create(end->shard, &end->qp, (struct hca_qp_config){.type = type, .pd = PD}), 0);
    end->key = shard_key_create(adapter->shards[0], HCA_KEY_REGION);
    end->key->pd = PD;
    end->key->access = HCA_LOCAL_WRITE | HCA_REMOTE_WRITE;
    end->key->base = (uintptr_t)end->memory;
    end->key->length = SIZE;
    hca_key_publish(end->key);
    end->sge = (struct hca_sge){0, SIZE, end->key->key};
    end->receive = (struct hca_receive){.pd = PD, .sge_count = 1, .sges = &end->sge};
    end->posted = end->completions = 0;
    end->has_receive = true;
    memset(end->memory, (int)(end - ends) + 1, SIZE);
    shard_leave(end->shard);
}

static void bring_up(struct end *end, const struct end *peer)
{
    struct hca_qp_attributes attributes = {.peer_qpn = peer->qp.hca.shared->qpn,
                                           .qkey = QKEY,
                                           .mtu = 1024,
                                           .pkey = WIRE_DEFAULT_PKEY,
                                           .access = HCA_REMOTE_WRITE,
                                           .timeout = 18,
                                           .retry_count = 7,
                                           .path = path_to_self()};

    shard_enter_all(end->shard);
    for (enum hca_qp_state to = HCA_INIT; to <= HCA_RTS; to++) {
        uint32_t required, optional;

        hca_qp_transition(end->qp.hca.type, to - 1, to, &required, &optional);
        assert_int_equal(shard_qp_modify(end->shard, &end->qp, to, &attributes, required), 0);
    }
    shard_leave(end->shard);
}

static void connect_ends(struct end *a, struct end *b)
{
    create(a, HCA_RC);
    create(b, HCA_RC);
    bring_up(a, b);
    bring_up(b, a);
}

static void destroy(struct end *end)
{
    shard_enter_all(end->shard);
    shard_qp_destroy(end->shard, &end->qp);
    if (end->key)
        shard_key_destroy(end->shard, end->key);
    shard_leave(end->shard);
}

static void post(struct end *end, struct hca_send send)
{
    shard_enter_all(end->shard);
    send.flags = HCA_SIGNALED;
    send.sge_count = 1;
    send.sges = &end->sge;
    end->send = send;
    end->posted++;
    shard_post(end->shard, &end->qp);
    shard_leave(end->shard);
}

/* Nobody polls, so each shard's thread has to be woken for its own packets. */
static enum hca_status await(struct end *end, uint32_t completions)
{
    for (uint64_t give_up = clock_now() + 20 * SECOND;; nap(MILLISECOND)) {
        shard_enter_all(end->shard);

        bool is_done = end->completions >= completions;
        enum hca_status status = end->status;

        shard_leave(end->shard);
        if (is_done)
            return status;
        assert_true(clock_now() < give_up);
    }
}

static void each_shard_is_a_member_with_numbers_of_its_own(void **state)
{
    (void)state;
    connect_ends(&ends[1], &ends[2]);
    shard_enter_all(ends[0].shard);
    for (int i = 1; i < SHARDS; i++) {
        uint32_t qpn = ends[i].qp.hca.shared->qpn, cursor = 0;

        assert_int_not_equal(ends[i].shard->member.number, ends[i - 1].shard->member.number);
        assert_int_equal(shm_block_owner(&ends[0].shard->shm, block_of_number(qpn)),
                         ends[i].shard->member.number);
        assert_ptr_equal(shard_qp_find(ends[i].shard, qpn), &ends[i].qp);
        assert_null(shard_qp_find(ends[i - 1].shard, qpn));
        assert_ptr_equal(shard_qp_next(ends[i].shard, &cursor), &ends[i].qp);
        assert_null(shard_qp_next(ends[i].shard, &cursor));
    }
    shard_leave(ends[0].shard);
    destroy(&ends[1]);
    destroy(&ends[2]);
}

static void a_send_crosses_from_shard_to_shard(void **state)
{
    (void)state;
    for (int from = 0; from < SHARDS; from++) {
        struct end *sender = &ends[from], *receiver = &ends[(from + 1) % SHARDS];
        uint64_t received = receiver->shard->hca.counters->received_bytes;

        connect_ends(sender, receiver);
        post(sender, (struct hca_send){.operation = HCA_SEND, .length = SIZE});
        assert_int_equal(await(sender, 1), HCA_SUCCESS);
        assert_int_equal(await(receiver, 1), HCA_SUCCESS);
        assert_memory_equal(receiver->memory, sender->memory, SIZE);
        assert_int_equal(receiver->shard->hca.counters->received_bytes, received + SIZE);
        destroy(sender);
        destroy(receiver);
    }
}

static bool polls_any_ring(struct shard *shard)
{
    shard_enter(shard);
    shard_poll(shard, 1);

    bool polls_any = !list_is_empty(&shard->shm.polled);

    shard_leave_poll(shard, false);
    return polls_any;
}

/* The request and its ACK each find their ring parked, once with the lease and once without. */
static void idle_rings_are_parked_until_a_packet_comes(void **state)
{
    struct end *sender = &ends[1], *receiver = &ends[2];
    uint64_t give_up = clock_now() + 60 * SECOND;

    (void)state;
    connect_ends(sender, receiver);
    for (uint32_t round = 1; round <= 4; round++) {
        while (polls_any_ring(sender->shard) || polls_any_ring(receiver->shard))
            assert_true(clock_now() < give_up);
        if (round % 2)
            nap(40 * MILLISECOND);
        shard_enter_all(receiver->shard);
        receiver->has_receive = true;
        shard_leave(receiver->shard);
        post(sender, (struct hca_send){.operation = HCA_SEND, .length = 8});
        assert_int_equal(await(receiver, round), HCA_SUCCESS);
        assert_int_equal(await(sender, round), HCA_SUCCESS);
    }
    destroy(sender);
    destroy(receiver);
}

static void a_key_that_one_shard_destroys_is_gone_for_all(void **state)
{
    struct end *writer = &ends[1], *target = &ends[2];

    (void)state;
    connect_ends(writer, target);
    writer->has_receive = false; /* or its flush would follow the failure */

    struct hca_send write = {
        .operation = HCA_WRITE, .length = SIZE, .remote.key = target->key->key};

    post(writer, write);
    assert_int_equal(await(writer, 1), HCA_SUCCESS);
    assert_memory_equal(target->memory, writer->memory, SIZE);
    shard_enter_all(ends[0].shard);
    shard_key_destroy(ends[0].shard, target->key);
    target->key = NULL;
    memset(target->memory, 0, SIZE);
    shard_leave(ends[0].shard);
    post(writer, write);
    assert_int_equal(await(writer, 2), HCA_REMOTE_ACCESS_ERROR);
    assert_int_equal(target->memory[0] | target->memory[SIZE - 1], 0);
    destroy(writer);
    destroy(target);
}

static void a_group_has_members_on_every_shard(void **state)
{
    struct wire_path path = path_to_self();

    (void)state;
    path.remote = wire_gid_from_ipv4((uint8_t[]){239, 1, 2, 3});
    for (struct end *end = ends; end < ends + SHARDS; end++) {
        create(end, HCA_UD);
        bring_up(end, end);
        shard_enter_all(end->shard);
        assert_int_equal(multicast_attach(end->shard, &end->qp, &path.remote, 0), 0);
        shard_leave(end->shard);
    }
    post(&ends[1], (struct hca_send){.operation = HCA_SEND,
                                     .length = 8,
                                     .datagram = {&path, WIRE_MULTICAST_QPN, QKEY}});
    for (struct end *end = ends; end < ends + SHARDS; end++) {
        assert_int_equal(await(end, end == &ends[1] ? 2 : 1), HCA_SUCCESS);
        assert_int_equal(end->memory[WIRE_GRH_SIZE], 2);
        shard_enter_all(end->shard);
        assert_int_equal(multicast_detach(end->shard, &end->qp, &path.remote, 0), 0);
        shard_leave(end->shard);
        destroy(end);
    }
}

static void a_move_to_no_member_is_ignored(void **state)
{
    (void)state;
    create(&ends[0], HCA_RC);
    shard_enter_all(ends[0].shard);

    struct shm_peer *peer = shm_peer_of_member(&ends[1].shard->shm, ends[0].shard->member.number);
    _Atomic struct qp_move *move = &adapter->tables->qp_moves[ends[0].qp.place];
    uint32_t qpn = ends[0].qp.hca.shared->qpn;

    assert_non_null(peer->base.tables);
    adapter->tables->moves = 1;
    *move = (struct qp_move){1, FABRIC_MAX_MEMBERS - 1};
    assert_int_equal(shm_sender_of(peer, qpn), FABRIC_MAX_MEMBERS - 1);
    *move = (struct qp_move){1, FABRIC_MAX_MEMBERS};
    assert_int_equal(shm_sender_of(peer, qpn), peer->base.member);
    *move = (struct qp_move){0};
    adapter->tables->moves = 0;
    shard_leave(ends[0].shard);
    destroy(&ends[0]);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(each_shard_is_a_member_with_numbers_of_its_own),
        cmocka_unit_test(a_send_crosses_from_shard_to_shard),
        cmocka_unit_test(idle_rings_are_parked_until_a_packet_comes),
        cmocka_unit_test(a_key_that_one_shard_destroys_is_gone_for_all),
        cmocka_unit_test(a_group_has_members_on_every_shard),
        cmocka_unit_test(a_move_to_no_member_is_ignored),
    };

    return cmocka_run_group_tests(tests, start_adapter, remove_fabric);
}
