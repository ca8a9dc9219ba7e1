/*
 * Frames and packets into an engine with live QPs and regions. No byte may change, and none may be
 * sent, unless a key or a posted request grants it. What is granted is worked out here, not asked.
 */
#include "fuzz.h"

#include "hca/qp.h"
#include "wire/frame.h"
#include "wire/icrc.h"

#include <errno.h>
#include <stdlib.h>

enum {
    STEP_PACKET,
    STEP_FRAME,
    STEP_SEND,
    STEP_RECEIVE,
    STEP_STATE,
    STEP_REVOKE,
    STEP_TIME,
    STEP_PACE,
    STEP_KINDS,
};

/* In a packet's step. */
enum { FROM_REQUESTS_PSN = 1, FROM_RESPONSES_PSN = 2, AS_RUN = 4, FROM_KEYS_START = 8 };
enum { IS_BLOCKED = 1, IS_LAZY = 2 };

enum { RC, RC_LOSSY, RC_CLOSED, UC, UD, XRC_SEND, XRC_RECEIVE, QPS };
enum { FIRST_QPN = 0x10, PD = 1, QKEY = 0x11, SRQ = 5, FIRST_PSN = WIRE_24_BITS - 2, SGES = 2 };

/* Each area has one key, whose region leaves a margin at both ends. The window is on BINDABLE. */
enum { LOCAL, WRITABLE, READABLE, ATOMIC, FAST, PAGED, GUARDED, FOREIGN, BINDABLE, AREAS };
enum { WINDOW = AREAS, KEYS, KEY_SLOTS = 16 };
enum { AREA_SIZE = 4352, MARGIN = 64, REGION_SIZE = AREA_SIZE - 2 * MARGIN - 3, PAGE = 256 };
enum { WINDOW_AT = 512, WINDOW_SIZE = 1001, ANY_ACCESS = HCA_LOCAL_WRITE | HCA_REMOTE_ACCESS };

const unsigned target_kinds = STEP_KINDS;

static const uint8_t rights[KEYS] = {
    [LOCAL] = HCA_LOCAL_WRITE,
    [WRITABLE] = HCA_LOCAL_WRITE | HCA_REMOTE_WRITE,
    [READABLE] = HCA_REMOTE_READ,
    [ATOMIC] = HCA_LOCAL_WRITE | HCA_REMOTE_ATOMIC,
    [FAST] = ANY_ACCESS,
    [PAGED] = ANY_ACCESS,
    [GUARDED] = ANY_ACCESS,
    [FOREIGN] = ANY_ACCESS,
    [BINDABLE] = HCA_LOCAL_WRITE | HCA_MAY_BIND,
    [WINDOW] = HCA_REMOTE_ACCESS,
};

struct work {
    struct hca_send send;
    struct hca_receive receive;
    struct hca_sge sges[SGES];
};

struct end {
    struct hca_qp_shared shared;
    struct hca_qp qp;
    unsigned posted, completed, receives_posted, receives_claimed, receives_completed;
};

static struct {
    struct hca hca;
    struct hca_key keys[KEY_SLOTS];
    struct port_counters counters[HCA_MAX_PORTS];
    struct hca_congestion congestion;
    struct end ends[QPS];
    bool is_revoked[KEYS];
    uint8_t pace;
    uint64_t now;
    unsigned successes, replies;
} run;

static struct work sends[QPS][MAX_STEPS], receives[QPS][MAX_STEPS];
static _Alignas(PAGE) uint8_t memory[AREAS][AREA_SIZE], expected[AREAS][AREA_SIZE];
static struct wire_path paths[3]; /* as we see them: RoCE v2 on IPv4 and IPv6, and v1 */

/* What a step may change. */
static struct iovec grants[KEYS + 2 * MAX_STEPS * SGES];
static unsigned grant_count;

static uint32_t key_of(unsigned slot)
{
    return slot << 8 | 0x5a;
}

static uint64_t iova_of(unsigned slot)
{
    return slot == WINDOW ? 0 : (slot + 1) << 16;
}

static struct iovec bytes_of(unsigned slot)
{
    return slot == WINDOW ? (struct iovec){memory[BINDABLE] + MARGIN + WINDOW_AT, WINDOW_SIZE}
                          : (struct iovec){memory[slot] + MARGIN, REGION_SIZE};
}

static struct end *end_of(struct hca_qp *qp)
{
    return container_of(qp, struct end, qp);
}

static bool peer_may(const struct end *end, unsigned slot, unsigned right)
{
    return (rights[slot] & right) && !run.is_revoked[slot] && slot != FOREIGN &&
           end != &run.ends[RC_CLOSED] && end != &run.ends[UD] &&
           (slot != WINDOW || end == &run.ends[RC]);
}

static void grant_list(const struct hca_sge *sges)
{
    for (const struct hca_sge *sge = sges; sge < sges + SGES; sge++) {
        unsigned slot = sge->key >> 8;
        uint64_t offset = sge->address - iova_of(slot);

        if ((rights[slot] & HCA_LOCAL_WRITE) && !run.is_revoked[slot] && slot != FOREIGN &&
            offset < REGION_SIZE)
            grants[grant_count++] = (struct iovec){memory[slot] + MARGIN + offset,
                                                   MIN(sge->length, REGION_SIZE - offset)};
    }
}

static void grant(const struct end *end, const struct wire_packet *packet)
{
    unsigned traits = wire_traits[packet->opcode], number = end - run.ends;
    unsigned right = traits & WIRE_HAS_ATOMIC_ETH ? HCA_REMOTE_ATOMIC : HCA_REMOTE_WRITE;

    if (traits & WIRE_IS_RESPONSE) {
        for (unsigned i = end->completed; i < end->posted; i++)
            if (sends[number][i].send.operation >= HCA_READ)
                grant_list(sends[number][i].sges);
    } else if (traits & WIRE_IS_SEND) {
        if (end->receives_completed < end->receives_posted)
            grant_list(receives[number][end->receives_completed].sges);
    } else if (traits & (WIRE_HAS_PAYLOAD | WIRE_HAS_ATOMIC_ETH)) {
        for (unsigned slot = 0; slot < KEYS; slot++)
            if (peer_may(end, slot, right))
                grants[grant_count++] = bytes_of(slot);
    }
}

static void check_memory(void)
{
    while (grant_count) {
        const struct iovec *granted = &grants[--grant_count];
        size_t offset = (uint8_t *)granted->iov_base - (uint8_t *)memory;

        memcpy((uint8_t *)expected + offset, granted->iov_base, granted->iov_len);
    }
    REQUIRE(memcmp(memory, expected, sizeof(memory)) == 0);
}

static bool peer_may_read(const struct end *end, const struct iovec *piece)
{
    for (unsigned slot = 0; slot < KEYS; slot++)
        if (peer_may(end, slot, HCA_REMOTE_READ) &&
            range_fits((uintptr_t)piece->iov_base - (uintptr_t)bytes_of(slot).iov_base,
                       piece->iov_len, bytes_of(slot).iov_len))
            return true;
    return piece->iov_base == run.hca.bounce && peer_may(end, GUARDED, HCA_REMOTE_READ);
}

/* What the engine sends must be a packet that it would read. */
static int transmit(struct hca_qp *qp, const struct wire_path *path,
                    const struct wire_packet *packet, const struct iovec *pieces, unsigned count)
{
    bool is_response = wire_traits[packet->opcode] & WIRE_IS_RESPONSE;
    uint8_t bytes[WIRE_MAX_ROCE_FRAME_SIZE];
    struct wire_frame frame;
    struct wire_packet decoded;
    size_t length = 0;

    if (run.pace & IS_BLOCKED)
        return -EAGAIN;
    for (unsigned i = 0; i < count; length += pieces[i++].iov_len)
        REQUIRE(!is_response || peer_may_read(end_of(qp), &pieces[i]));
    REQUIRE(length == packet->length && length <= qp->shared->attributes.mtu);
    length = wire_frame_encode(path, 0xc000, packet, pieces, count, bytes);
    REQUIRE(wire_frame_parse(&frame, bytes, length) == 0);
    REQUIRE(wire_frame_decode(&frame, bytes, &decoded) == 0);
    REQUIRE(decoded.psn == packet->psn && decoded.length == packet->length);
    run.replies += is_response && packet->syndrome == WIRE_ACK_NO_CREDITS;
    return 0;
}

static const struct hca_send *send_at(struct hca_qp *qp, uint32_t index)
{
    struct end *end = end_of(qp);

    REQUIRE(index >= end->completed && index <= end->posted);
    return index < end->posted ? &sends[end - run.ends][index].send : NULL;
}

static const struct hca_receive *receive_at(struct hca_qp *qp, uint32_t srq_number, uint32_t index)
{
    struct end *end = end_of(qp);

    REQUIRE(index == end->receives_completed && index < end->receives_claimed);
    REQUIRE(qp->type != HCA_XRC_RECEIVE || srq_number == SRQ);
    return &receives[end - run.ends][index].receive;
}

static const struct hca_receive *claim_receive(struct hca_qp *qp, uint32_t srq_number)
{
    struct end *end = end_of(qp);

    if (end->receives_claimed == end->receives_posted)
        return NULL;
    return receive_at(qp, srq_number, end->receives_claimed++);
}

static void explain(const struct hca_qp *qp)
{
    char text[200];

    REQUIRE(*hca_explain(&qp->shared->diagnosis, text, sizeof(text)));
}

/* Work completes once, and in order. */
static void complete(struct hca_qp *qp, const struct hca_completion *completion)
{
    struct end *end = end_of(qp);

    if (!hca_is_receive(completion)) {
        REQUIRE(completion->index == end->completed++ && end->completed <= end->posted);
    } else {
        const struct hca_sge *sges = receive_at(qp, SRQ, completion->index)->sges;

        end->receives_completed++;
        REQUIRE(completion->operation != HCA_RECEIVE ||
                completion->length <= sges[0].length + sges[1].length);
        if (completion->flags & HCA_WITH_INVALIDATE) {
            unsigned slot = completion->immediate >> 8 & (KEY_SLOTS - 1);

            REQUIRE(slot == FAST || slot == WINDOW);
            run.is_revoked[slot] = true;
        }
    }
    run.successes += completion->status == HCA_SUCCESS;
    if (completion->status != HCA_SUCCESS && completion->status != HCA_FLUSHED)
        explain(qp);
}

static void take_event(struct hca_qp *qp, enum hca_event event)
{
    REQUIRE(hca_event_name(event));
    explain(qp);
}

static bool find_xrc_srq(struct hca_qp *qp, uint32_t srq_number, uint32_t *pd)
{
    (void)qp;
    *pd = PD;
    return srq_number == SRQ;
}

/* The paged area lacks its last page. */
static void *locate(const struct hca_memory *kind, const struct hca_key *key, uint64_t position,
                    uint32_t *length, bool writing)
{
    (void)kind;
    (void)key;
    (void)writing;
    *length = MIN(*length, PAGE - position % PAGE);
    return position < (uintptr_t)memory[PAGED] + AREA_SIZE - PAGE ? (void *)(uintptr_t)position
                                                                  : NULL;
}

/* The guarded area has lost its second half. */
static bool is_mapped(const void *address, size_t length)
{
    uintptr_t offset = (uintptr_t)address - (uintptr_t)memory[GUARDED];

    return offset >= AREA_SIZE || offset + length <= AREA_SIZE / 2;
}

static bool copy_guarded(void *to, const void *from, size_t length)
{
    if (!is_mapped(to, length) || !is_mapped(from, length))
        return false;
    memcpy(to, from, length);
    return true;
}

static bool is_writable(void *word)
{
    return is_mapped(word, sizeof(uint64_t));
}

enum { PLAIN_MEMORY, PAGED_MEMORY, GUARDED_MEMORY };

static const struct wire_path *path_of(const struct end *end)
{
    return &paths[(end - run.ends) % ARRAY_SIZE(paths)];
}

static void move(struct end *end, enum hca_qp_state to)
{
    static const uint16_t mtus[QPS] = {256, 256, 1024, 256, 1024, 4096, 4096};
    struct hca_qp_attributes attributes = {
        .peer_qpn = 0x77,
        .qkey = QKEY,
        .send_psn = FIRST_PSN,
        .receive_psn = FIRST_PSN,
        .mtu = mtus[end - run.ends],
        .pkey = WIRE_DEFAULT_PKEY,
        .access = end == &run.ends[RC_CLOSED] ? 0 : HCA_REMOTE_ACCESS,
        .timeout = 14,
        .retry_count = 2,
        .rnr_retry = end == &run.ends[RC] ? HCA_RNR_RETRY_FOREVER : 2,
        .requester_depth = 2,
        .responder_depth = end == &run.ends[RC] ? HCA_MAX_RESPONDER_DEPTH : 2,
        .path = *path_of(end),
    };
    uint32_t required, optional;

    hca_qp_transition(end->qp.type, hca_qp_state(&end->qp), to, &required, &optional);
    if (hca_qp_modify(&end->qp, to, &attributes, required) == 0 && to == HCA_RESET)
        end->posted = end->completed = end->receives_posted = end->receives_claimed =
            end->receives_completed = 0;
}

static void start_qp(unsigned number)
{
    static const uint8_t types[QPS] = {HCA_RC, HCA_RC,       HCA_RC,         HCA_UC,
                                       HCA_UD, HCA_XRC_SEND, HCA_XRC_RECEIVE};
    static struct hca_route lossy = {.lossy = true, .congestion = &run.congestion};
    struct end *end = &run.ends[number];
    struct hca_qp_config config = {.shared = &end->shared,
                                   .type = types[number],
                                   .qpn = FIRST_QPN + number,
                                   .pd = PD,
                                   .port_mtu = 1024,
                                   .uses_srq = number == RC_CLOSED};

    REQUIRE(hca_qp_init(&run.hca, &end->qp, &config) == 0);
    hca_qp_set_route(&end->qp, number == RC_LOSSY || number == XRC_SEND ? &lossy : NULL);
    for (enum hca_qp_state state = HCA_INIT; state <= (number == XRC_RECEIVE ? HCA_RTR : HCA_RTS);
         state++) {
        move(end, state);
        REQUIRE(hca_qp_state(&end->qp) == state);
    }
}

static void start_keys(void)
{
    struct hca_bind bind = {.window_key = key_of(WINDOW),
                            .new_key = key_of(WINDOW),
                            .region_key = key_of(BINDABLE),
                            .access = rights[WINDOW] | HCA_ZERO_BASED,
                            .address = iova_of(BINDABLE) + WINDOW_AT,
                            .length = WINDOW_SIZE};

    for (unsigned slot = 0; slot < AREAS; slot++) {
        run.keys[slot] = (struct hca_key){
            .kind = slot == FAST ? HCA_KEY_FAST_REGION : HCA_KEY_REGION,
            .memory = slot == PAGED     ? PAGED_MEMORY
                      : slot == GUARDED ? GUARDED_MEMORY
                                        : PLAIN_MEMORY,
            .access = rights[slot],
            .key = key_of(slot),
            .pd = slot == FOREIGN ? PD + 1 : PD,
            .iova = iova_of(slot),
            .length = REGION_SIZE,
            .base = (uintptr_t)bytes_of(slot).iov_base,
        };
        hca_key_publish(&run.keys[slot]);
    }
    run.keys[WINDOW] = (struct hca_key){.kind = HCA_KEY_WINDOW_2, .key = key_of(WINDOW), .pd = PD};
    REQUIRE(hca_key_bind(&run.ends[RC].qp, &bind));
}

static void deliver(const struct wire_packet *packet, const struct wire_path *path)
{
    struct end *end = &run.ends[(packet->dest_qpn - FIRST_QPN) % QPS];

    grant(end, packet);
    hca_receive(&end->qp, packet, path ? path : path_of(end), NULL);
}

/* Zeroes follow the step's bytes. PSN and address may be relative, which keeps them plausible. */
static void receive_packet(struct input *input)
{
    unsigned flags = take(input, 1);
    size_t zeroes = take(input, 2) % (2 * WIRE_MAX_MTU), size = input->size + zeroes;
    uint8_t *bytes = take_block(input, size);
    struct wire_packet packet;

    if (wire_decode(&packet, bytes, size) == 0) {
        const struct hca_qp *qp = &run.ends[(packet.dest_qpn - FIRST_QPN) % QPS].qp;

        if (flags & FROM_REQUESTS_PSN)
            packet.psn = psn_add(packet.psn, hca_qp_query(qp).receive_psn);
        if (flags & FROM_RESPONSES_PSN)
            packet.psn = psn_add(packet.psn, qp->requester.unacked_psn);
        if ((flags & FROM_KEYS_START) &&
            (wire_traits[packet.opcode] & (WIRE_HAS_RETH | WIRE_HAS_ATOMIC_ETH)))
            packet.address += iova_of(packet.rkey >> 8 & (KEY_SLOTS - 1));
        if ((flags & AS_RUN) && packet.length > 256)
            packet.burst_mtu = 256;
        deliver(&packet, NULL);
    }
    free(bytes);
}

/* A UDP socket hides the IP header. With the guess that it is left with, the ICRC must be right. */
static void check_as_datagram(const struct wire_frame *frame, const uint8_t *bytes,
                              const struct wire_path *path)
{
    const uint8_t *udp = bytes + frame->payload, *transport = udp + WIRE_UDP_SIZE;
    struct wire_envelope envelope = {path->remote, path->local, load_be16(udp), 0};
    size_t size = frame->payload_size - WIRE_UDP_SIZE - WIRE_ICRC_SIZE;

    if (size % 4 == 0 && wire_icrc_check(&envelope, transport, size))
        REQUIRE(wire_icrc_in_envelope(&envelope, transport, size) == load_le32(transport + size));
}

static void receive_frame(struct input *input)
{
    bool reseals = take(input, 1) & 1;
    size_t size = input->size;
    uint8_t *bytes = take_block(input, size);
    struct wire_frame frame;
    struct wire_packet packet;

    if (wire_frame_parse(&frame, bytes, size) == 0 && wire_frame_roce_version(&frame, bytes)) {
        struct wire_path path = wire_frame_path(&frame, bytes);

        REQUIRE(range_fits(frame.payload, frame.payload_size, size));
        if (reseals)
            wire_frame_seal(&frame, bytes);

        int error = wire_frame_decode(&frame, bytes, &packet);

        REQUIRE(!reseals || error != -EILSEQ);
        if (error != -EBADMSG && wire_frame_roce_version(&frame, bytes) == WIRE_ROCE_V2)
            check_as_datagram(&frame, bytes, &path);
        if (!error)
            deliver(&packet, &path);
    }
    free(bytes);
}

static uint32_t take_sges(struct input *input, struct hca_sge *sges)
{
    for (int i = 0; i < SGES; i++) {
        unsigned slot = take(input, 1) % KEYS;

        sges[i].key = key_of(slot);
        sges[i].address = iova_of(slot) + take(input, 2);
        sges[i].length = take(input, 2);
    }
    return sges[0].length + sges[1].length;
}

static void post_send(struct end *end, struct input *input)
{
    struct work *work = &sends[end - run.ends][end->posted++];
    struct hca_send *send = &work->send;

    *send = (struct hca_send){.sge_count = SGES, .sges = work->sges};
    send->operation = take(input, 1) % (HCA_ATOMIC_WRITE + 1);
    send->flags = HCA_SIGNALED | (take(input, 1) & (HCA_MALFORMED - 1));
    send->length = take_sges(input, work->sges);
    if (end->qp.type == HCA_UD)
        send->datagram.path = path_of(end);
    hca_qp_post(&end->qp, end->posted - 1, send);
}

static void post_receive(struct end *end, struct input *input)
{
    struct work *work = &receives[end - run.ends][end->receives_posted];

    work->receive = (struct hca_receive){end->receives_posted++, PD, SGES, work->sges};
    take_sges(input, work->sges);
}

static void revoke(unsigned slot)
{
    if (slot == BINDABLE && !run.is_revoked[WINDOW])
        return; /* no face allows it */
    hca_key_withdraw(&run.hca, &run.keys[slot]);
    run.is_revoked[slot] = true;
}

/* No packet may keep the engine busy for ever. */
static void serve(void)
{
    hca_unblock(&run.hca);
    for (int round = 0; hca_run(&run.hca); round++)
        REQUIRE(round < 1000);
    hca_send_acks(&run.hca);
    hca_advance(&run.hca, run.now);
}

void target_prepare(void)
{
    paths[0] = (struct wire_path){.local = wire_gid_from_ipv4((uint8_t[]){192, 0, 2, 1}),
                                  .remote = wire_gid_from_ipv4((uint8_t[]){192, 0, 2, 2}),
                                  .protocol = WIRE_ROCE_V2};
    paths[1] = (struct wire_path){.local = {{0xfe, 0x80, [15] = 1}},
                                  .remote = {{0xfe, 0x80, [15] = 2}},
                                  .protocol = WIRE_ROCE_V2};
    paths[2] = paths[1];
    paths[2].protocol = WIRE_ROCE_V1;
    paths[2].has_vlan = true;
}

void target_start(void)
{
    static const struct hca_face face = {.send_at = send_at,
                                         .claim_receive = claim_receive,
                                         .receive_at = receive_at,
                                         .complete = complete,
                                         .event = take_event,
                                         .find_xrc_srq = find_xrc_srq};
    static const struct hca_memory kinds[HCA_MEMORY_KINDS] = {
        [PAGED_MEMORY] = {.locate = locate}, [GUARDED_MEMORY] = {NULL, copy_guarded, is_writable}};
    static const struct hca_link link = {.transmit = transmit};

    memset(&run, 0, sizeof(run));
    memset(memory, 0xa5, sizeof(memory));
    memset(expected, 0xa5, sizeof(expected));
    run.hca.face = &face;
    run.hca.link = &link;
    run.hca.keys = (struct hca_key_table){.entries = run.keys, .count = KEY_SLOTS, .kinds = kinds};
    run.hca.counters = run.counters;
    hca_init(&run.hca);
    hca_congestion_init(&run.congestion);
    for (unsigned number = 0; number < QPS; number++)
        start_qp(number);
    start_keys();
}

void target_step(unsigned kind, struct input *input)
{
    unsigned first = kind > STEP_FRAME ? take(input, 1) : 0;
    struct end *end = &run.ends[first % QPS];

    if (kind == STEP_PACKET)
        receive_packet(input);
    else if (kind == STEP_FRAME)
        receive_frame(input);
    else if (kind == STEP_SEND)
        post_send(end, input);
    else if (kind == STEP_RECEIVE)
        post_receive(end, input);
    else if (kind == STEP_STATE)
        move(end, take(input, 1) % HCA_STATES);
    else if (kind == STEP_REVOKE)
        revoke(first % KEYS);
    else if (kind == STEP_TIME)
        run.now += 1ULL << first % 36;
    else
        run.pace = first;
    if (!(run.pace & IS_LAZY))
        serve();
    check_memory();
}

void target_finish(void)
{
    for (struct end *end = run.ends; end < run.ends + QPS; end++) {
        move(end, HCA_ERR);
        REQUIRE(hca_qp_state(&end->qp) == HCA_RESET || end->completed == end->posted);
        REQUIRE(end->receives_completed == end->receives_claimed);
        hca_qp_destroy(&end->qp);
    }
    REQUIRE(run.congestion.in_flight == 0);
    hca_destroy(&run.hca);
    check_memory();
}

static struct wire_packet packet_for(unsigned number, uint8_t opcode, unsigned slot,
                                     uint32_t length)
{
    return (struct wire_packet){.opcode = opcode,
                                .ack_request = true,
                                .pkey = WIRE_DEFAULT_PKEY,
                                .dest_qpn = FIRST_QPN + number,
                                .qkey = QKEY,
                                .srq_number = SRQ,
                                .immediate = key_of(slot),
                                .rkey = key_of(slot),
                                .dma_length = length,
                                .swap_add = 1,
                                .length = wire_traits[opcode] & WIRE_HAS_PAYLOAD ? length : 0};
}

static void play_encoded(struct wire_packet packet)
{
    uint8_t headers[WIRE_MAX_HEADERS_SIZE];
    bool is_response = wire_traits[packet.opcode] & WIRE_IS_RESPONSE;

    put(is_response ? FROM_RESPONSES_PSN : FROM_REQUESTS_PSN | FROM_KEYS_START, 1);
    put(packet.length + wire_padding(packet.length), 2);
    put_bytes(headers, wire_encode(&packet, headers));
    play(STEP_PACKET);
}

static void play_packet(unsigned number, uint8_t opcode, unsigned slot, uint32_t length)
{
    play_encoded(packet_for(number, opcode, slot, length));
}

static void play_receive(unsigned number)
{
    PLAY(STEP_RECEIVE, number, LOCAL, 0, 0, 0, 100, PAGED, 0, 9, 4, 0);
}

static void sends_arrive(void)
{
    for (int i = 0; i < 3; i++)
        play_receive(RC);
    play_packet(RC, WIRE_SEND_FIRST, LOCAL, 256);
    play_packet(RC, WIRE_SEND_MIDDLE, LOCAL, 256);
    play_packet(RC, WIRE_SEND_LAST_IMMEDIATE, LOCAL, 7);
    play_packet(RC, WIRE_SEND_ONLY_INVALIDATE, FAST, 8);
    play_packet(RC, WIRE_SEND_ONLY_INVALIDATE, WINDOW, 0);
    EXPECT(run.successes == 3);
}

static void writes_arrive(void)
{
    struct wire_packet first = packet_for(RC, WIRE_WRITE_FIRST, WINDOW, WINDOW_SIZE);

    first.length = 256;
    play_encoded(first);
    play_packet(RC, WIRE_WRITE_MIDDLE, WINDOW, 256);
    play_packet(RC, WIRE_WRITE_MIDDLE, WINDOW, 256);
    play_packet(RC, WIRE_WRITE_LAST, WINDOW, WINDOW_SIZE - 3 * 256);
    first = packet_for(RC, WIRE_WRITE_ONLY, WRITABLE, 100);
    first.address += REGION_SIZE - 100;
    play_encoded(first);
    play_receive(RC);
    play_packet(RC, WIRE_WRITE_ONLY_IMMEDIATE, GUARDED, 33);
    play_packet(RC, WIRE_ATOMIC_WRITE, PAGED, 8);
    EXPECT(run.replies == 7 && run.successes == 1);
}

static void reads_arrive(void)
{
    struct wire_packet again = packet_for(RC_LOSSY, WIRE_READ_REQUEST, READABLE, 200);

    play_packet(RC_LOSSY, WIRE_READ_REQUEST, READABLE, REGION_SIZE);
    again.psn = WIRE_24_BITS - 1;
    play_encoded(again);
    PLAY(STEP_PACE, IS_BLOCKED);
    play_packet(RC_LOSSY, WIRE_FETCH_ADD, ATOMIC, 0);
    play_packet(RC_LOSSY, WIRE_COMPARE_SWAP, GUARDED, 0);
    PLAY(STEP_PACE, 0);
    play_packet(RC, WIRE_READ_REQUEST, GUARDED, 300);
    play_packet(RC, WIRE_READ_REQUEST, PAGED, 300);
    EXPECT(run.replies == 17 + 1 + 2 + 4);
    PLAY(STEP_REVOKE, READABLE);
}

static void answers_arrive(void)
{
    struct wire_packet nak = packet_for(RC_LOSSY, WIRE_ACK, LOCAL, 0);

    PLAY(STEP_SEND, RC_LOSSY, HCA_SEND, 0, READABLE, 0, 0, 0, 9);
    PLAY(STEP_SEND, RC_LOSSY, HCA_READ, 0, LOCAL, 0, 0, 1, 0, PAGED, 0, 9, 1, 5);
    PLAY(STEP_SEND, RC_LOSSY, HCA_FETCH_ADD, 0, LOCAL, 8, 0, 0, 8);
    nak.syndrome = WIRE_SYNDROME_RNR | 1;
    play_encoded(nak);
    PLAY(STEP_TIME, 27);
    nak.syndrome = WIRE_NAK_SEQUENCE;
    play_encoded(nak);
    play_packet(RC_LOSSY, WIRE_ACK, LOCAL, 0);
    PLAY(STEP_STATE, RC_LOSSY, HCA_SQD);
    play_packet(RC_LOSSY, WIRE_READ_RESPONSE_FIRST, LOCAL, 256);
    play_packet(RC_LOSSY, WIRE_READ_RESPONSE_MIDDLE, LOCAL, 256);
    play_packet(RC_LOSSY, WIRE_READ_RESPONSE_LAST, LOCAL, 5);
    play_packet(RC_LOSSY, WIRE_ATOMIC_ACK, LOCAL, 0);
    EXPECT(run.successes == 3);
}

static void other_transports(void)
{
    play_receive(UC);
    play_receive(UD);
    play_receive(XRC_RECEIVE);
    play_packet(UC, WIRE_UC | WIRE_SEND_FIRST, LOCAL, 256);
    play_packet(UC, WIRE_UC | WIRE_WRITE_ONLY_IMMEDIATE, FAST, 20);
    play_packet(UD, WIRE_UD | WIRE_SEND_ONLY, LOCAL, 500);
    play_packet(XRC_RECEIVE, WIRE_XRC | WIRE_SEND_ONLY, LOCAL, 500);
    play_packet(XRC_RECEIVE, WIRE_XRC | WIRE_WRITE_ONLY, FAST, 4096);
    PLAY(STEP_SEND, XRC_SEND, HCA_WRITE, 0, LOCAL, 0, 0, 0, 50);
    play_packet(XRC_SEND, WIRE_XRC | WIRE_ACK, LOCAL, 0);
    EXPECT(run.successes == 4);
}

static void frames_arrive(void)
{
    for (unsigned number = RC; number <= UD; number++) {
        static const uint8_t transports[] = {[UC] = WIRE_UC, [UD] = WIRE_UD};
        struct wire_packet packet = packet_for(number, transports[number] | WIRE_SEND_ONLY, 0, 5);
        struct wire_path path = wire_path_reverse(path_of(&run.ends[number]));
        uint8_t frame[WIRE_MAX_ROCE_FRAME_SIZE];

        packet.psn = FIRST_PSN;
        play_receive(number);
        put(true, 1);
        put_bytes(frame,
                  wire_frame_encode(&path, 0xc000, &packet, &(struct iovec){"hello", 5}, 1, frame));
        play(STEP_FRAME);
    }
    EXPECT(run.successes == UD + 1);
}

void target_make_seeds(void)
{
    seed("sends", sends_arrive);
    seed("writes", writes_arrive);
    seed("reads", reads_arrive);
    seed("answers", answers_arrive);
    seed("other-transports", other_transports);
    seed("frames", frames_arrive);
}
