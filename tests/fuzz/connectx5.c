/*
 * The ConnectX-5 at its registers: commands, entries and frames. Each seed checks what the card
 * does and says, so they are also run as a test, on big-endian processors too.
 */
#include "connectx5_guest.h"

#include "mlx5/opcodes.h"

enum opcode { INVALIDATING_SEND = 1, WRITE = 8, SEND = 0xa, LSO = 0xe, READ = 0x10 };
enum { FETCH_ADD = 0x12, UMR = 0x25 };
enum kind { SENT = 0, GOT_SEND = 2, GOT_INVALIDATION = 4, RESIZED = 5, SEND_FAILED = 13 };
enum { BAD_OPERATION = 0x02, BAD_PROTECTION = 0x04, BAD_BIND = 0x06, REMOTE_BAD_ACCESS = 0x13 };
enum { SOURCE = DATA, TARGET = DATA + 4 * PAGE };

static const char text[] = "Forty-eight bytes, which do not fit a completion";
static unsigned completions, events;

static void start(void)
{
    completions = events = 0;
    play(STEP_BRING_UP);
    write_memory(SOURCE, text, sizeof(text));
}

static void begin(enum queue queue, uint8_t opcode, uint8_t units, uint32_t immediate)
{
    put(queue, 1), put(0, 1);
    put(opcode, 4), put(units, 4), put(8, 4), put(immediate, 4);
}

static void put_pointer(uint32_t key, uint64_t address, uint32_t length)
{
    put(length, 4), put(key, 4), put(address, 8);
}

static void put_remote(uint32_t key, uint64_t address)
{
    put(address, 8), put((uint64_t)key << 32, 8);
}

static void receive(enum queue queue, uint64_t address)
{
    put(queue, 1);
    if (queue >= SRQ)
        put(1ULL << 32, 8), put(0, 8); /* the next entry's index */
    put_pointer(BUS_KEY, address, PAGE);
    put_pointer(0x100, 0, 0);
    play(STEP_RECEIVE);
}

static void transfer(enum queue queue, uint8_t opcode, uint32_t key, uint64_t remote,
                     uint64_t local)
{
    begin(queue, opcode, 3, 0);
    put_remote(key, remote);
    put_pointer(BUS_KEY, local, sizeof(text));
    play(STEP_SEND);
}

static const uint8_t *expect_completion(enum kind kind, enum queue queue, uint8_t syndrome)
{
    const uint8_t *entry = guest.ram + CQ_BUFFERS + BLOCK * completions++;

    EXPECT(entry[63] >> 4 == kind && !(entry[63] & 1));
    EXPECT(queue == RQ || load_be24(entry + 57) == queue_number(queue));
    EXPECT(!syndrome || entry[55] == syndrome);
    return entry;
}

static void expect_event(uint8_t type, unsigned word, uint32_t value)
{
    const uint8_t *entry = guest.ram + EQ_BUFFER + BLOCK * events++;

    EXPECT(!entry[63] && entry[1] == type && load_be32(entry + 32 + 4 * word) == value);
}

static bool holds_text(uint32_t address)
{
    return memcmp(guest.ram + address, text, sizeof(text)) == 0;
}

static void expect_refusal(uint8_t status, const char *words)
{
    EXPECT(guest.status == status && has_logged(words));
}

static void booting(void)
{
    driver_connect();
    TRY(FW_ALLOC_PD, 16, VARIANT(0));
    expect_refusal(0x04, "ENABLE_HCA must come first");
    DO(FW_ENABLE_HCA, 16, VARIANT(0));
    TRY(FW_CREATE_XRQ, 16, VARIANT(0));
    expect_refusal(0x02, "command CREATE_XRQ fails with status 0x02 (bad opcode)");
    TRY(0xabc, 16, VARIANT(0));
    expect_refusal(0x02, "command 0xabc fails");
    TRY(FW_SET_HCA_CAP, 16, VARIANT(0));
    expect_refusal(0x50, "its input has 16 bytes");
    TRY(FW_NOP, 4, VARIANT(0));
    EXPECT(guest.delivery == 0x07 << 1);
    TRY(FW_INIT_HCA, 16, VARIANT(0));
    expect_refusal(0x0f, "it has 0 pages");
    DO(FW_QUERY_PAGES, 16, VARIANT(1));
    EXPECT(load_be32(guest.answer + 12) == 6);
    TRY(FW_MANAGE_PAGES, 24, VARIANT(1), {0x60, 32, 1}, {0x80, 64, HOLE});
    expect_refusal(0x03, "bus address 0x28000 is not in the guest's memory");
    DO(FW_MANAGE_PAGES, 24, VARIANT(1), {0x60, 32, 1}, {0x80, 64, DATA});
    DO(FW_MANAGE_PAGES, 16, VARIANT(2), {0x60, 32, 9});
    EXPECT(load_be32(guest.answer + 8) == 1 && load_be64(guest.answer + 16) == DATA);
    DO(FW_QUERY_HCA_CAP, 16, VARIANT(1));
    EXPECT(guest.answer[16 + 0x1b8 / 8] == 1);
}

static void objects(void)
{
    start();
    TRY(FW_DESTROY_CQ, 16, NUMBER(CQ));
    expect_refusal(0x09, "CQ 0x1 still has");
    TRY(FW_RTR2RTS_QP, 272, NUMBER(FIRST_QPN));
    expect_refusal(0x10, "QP 0x100 is in RTS");
    TRY(FW_CREATE_CQ, 280, {0x91, 1, 1});
    expect_refusal(0x03, "compressing entries is not modelled");
    DO(FW_QUERY_QP, 16, NUMBER(FIRST_QPN));
    EXPECT(guest.answer[24] >> 4 == 3);
    DO(FW_ATTACH_TO_MCG, 32, NUMBER(queue_number(UD)), {0x80, 8, 0xff});
    DO(FW_ACCESS_REG, 32, VARIANT(1), {0x50, 16, 0x5003});
    DO(FW_QUERY_VPORT_COUNTER, 32, VARIANT(0));
    DO(FW_QUERY_HCA_VPORT_PKEY, 16, {0x70, 16, 0});
    EXPECT(load_be32(guest.answer + 16) == 0xffff);

    receive(RC_B, TARGET);
    DO(FW_2ERR_QP, 16, NUMBER(queue_number(RC_B)));
    expect_completion(SEND_FAILED + 1, RC_B, 0x05);
    DO(FW_DESTROY_QP, 16, NUMBER(queue_number(RC_B)));
    TRY(FW_QUERY_QP, 16, NUMBER(queue_number(RC_B)));
    expect_refusal(0x05, "there is no QP 0x101");
    DO(FW_TEARDOWN_HCA, 16, VARIANT(0));
}

static void messages(void)
{
    start();
    receive(RC_B, TARGET);
    begin(RC_A, SEND, 3, 0);
    put(1U << 31 | 12, 4), put_bytes(text, 12);
    put_pointer(BUS_KEY, SOURCE + 12, sizeof(text) - 12);
    play(STEP_SEND);
    EXPECT(load_be32(expect_completion(GOT_SEND, RC_B, 0) + 44) == sizeof(text));
    expect_completion(SENT, RC_A, 0);
    EXPECT(holds_text(TARGET));

    /* RC_A takes a short message into its completion, and leaves the buffer alone. */
    receive(RC_A, TARGET + PAGE);
    begin(RC_B, SEND, 2, 0);
    put_pointer(BUS_KEY, SOURCE, 20);
    play(STEP_SEND);

    const uint8_t *entry = expect_completion(GOT_SEND, RC_A, 0);

    EXPECT(entry[63] & 4 && memcmp(entry, text, 20) == 0 && !guest.ram[TARGET + PAGE]);
    expect_completion(SENT, RC_B, 0);

    transfer(RC_A, READ, BUS_KEY, SOURCE, TARGET + 2 * PAGE);
    expect_completion(SENT, RC_A, 0);
    EXPECT(holds_text(TARGET + 2 * PAGE));

    receive(XRC_SRQ, TARGET + 3 * PAGE);
    begin(XRC_OUT, SEND, 3, 0);
    put((uint64_t)queue_number(XRC_SRQ) << 32, 8), put(0, 8);
    put_pointer(BUS_KEY, SOURCE, sizeof(text));
    play(STEP_SEND);
    expect_completion(GOT_SEND, XRC_IN, 0);
    expect_completion(SENT, XRC_OUT, 0);
    EXPECT(holds_text(TARGET + 3 * PAGE));

    receive(UD, TARGET + 4 * PAGE);
    begin(UD, SEND, 5, 0);
    put((uint64_t)QKEY << 32, 8), put(1U << 31 | queue_number(UD), 4), put(0xc000, 4);
    put(0, 4), put_bytes(our_mac, 6), put(64, 2), put(0, 4), put_bytes(our_gid, 16);
    put_pointer(BUS_KEY, SOURCE, sizeof(text));
    play(STEP_SEND);
    expect_completion(SENT, UD, 0);
    expect_completion(GOT_SEND, UD, 0);
    EXPECT(holds_text(TARGET + 4 * PAGE + 40));
}

/* The word and the result have the byte order that the driver has named, whatever ours is. */
static void atomics(void)
{
    start();
    for (unsigned is_big = 0; is_big < 2; is_big++) {
        uint64_t (*load)(const void *) = is_big ? load_be64 : load_le64;
        uint8_t word[8];

        (is_big ? store_be64 : store_le64)(word, 0x1ff);
        write_memory(TARGET, word, sizeof(word));
        DO(FW_ACCESS_REG, 32, VARIANT(0), {0x50, 16, 0x7004}, {0x80, 1, is_big});
        begin(RC_A, FETCH_ADD, 4, 0);
        put_remote(BUS_KEY, TARGET);
        put(2, 8), put(0, 8);
        put_pointer(BUS_KEY, SOURCE, 8);
        play(STEP_SEND);
        expect_completion(SENT, RC_A, 0);
        EXPECT(load(guest.ram + SOURCE) == 0x1ff && load(guest.ram + TARGET) == 0x201);
    }
}

/* Leaves the caller to put the key's list, of 64 bytes. */
static void begin_key_change(enum queue queue, uint32_t key, uint64_t start, uint64_t length)
{
    enum { INLINE_IF_FREE = 0xa0, ALL_RIGHTS = 0x7c, INVALIDATION = 1 << 24 };
    enum { CHOICES = 1 << 29 | 0x1f << 17 | 1 << 13 | 1 << 8 | 1 << 6 | 3 };

    begin(queue, UMR, 12, key);
    put(INLINE_IF_FREE, 1), put(0, 3), put(4, 2), put(0, 2), put(CHOICES, 8);
    put(0, 8), put(0, 8), put(0, 8), put(0, 8);
    put(ALL_RIGHTS << 8, 4), put(key, 4), put(0, 4), put(INVALIDATION, 4);
    put(start, 8), put(length, 8);
    put(0, 8), put(0, 8), put(0, 8), put(12, 4), put(0, 4);
}

static void keys(void)
{
    enum { VIRTUAL = 0x70000ff0, FAST = FAST_KEY | 7, WINDOW = WINDOW_KEY | 3 };

    start();
    begin_key_change(RC_B, FAST, VIRTUAL, PAGE);
    put(TARGET + 2 * PAGE, 8), put(TARGET, 8);
    put_bytes((uint8_t[48]){0}, 48);
    play(STEP_SEND);
    expect_completion(SENT, RC_B, 0);

    begin_key_change(RC_B, WINDOW, 0, sizeof(text));
    put_pointer(FAST, VIRTUAL, sizeof(text));
    put_bytes((uint8_t[48]){0}, 48);
    play(STEP_SEND);
    expect_completion(SENT, RC_B, 0);

    transfer(RC_A, WRITE, WINDOW, 0, SOURCE);
    expect_completion(SENT, RC_A, 0);
    EXPECT(memcmp(guest.ram + TARGET + 3 * PAGE - 16, text, 16) == 0);
    EXPECT(strcmp((char *)guest.ram + TARGET, text + 16) == 0);

    receive(RC_B, TARGET);
    begin(RC_A, INVALIDATING_SEND, 1, FAST);
    play(STEP_SEND);
    EXPECT(load_be32(expect_completion(GOT_INVALIDATION, RC_B, 0) + 36) == FAST);
    expect_completion(SENT, RC_A, 0);

    transfer(RC_A, WRITE, WINDOW, 0, SOURCE);
    expect_completion(SEND_FAILED, RC_A, REMOTE_BAD_ACCESS);
    EXPECT(has_logged("piece 0 of key 0x1203"));
    expect_event(0x11, 6, queue_number(RC_B));

    begin_key_change(RC_SRQ, WINDOW, 0, 1);
    put_bytes((uint8_t[BLOCK]){0}, BLOCK);
    play(STEP_SEND);
    expect_completion(SEND_FAILED, RC_SRQ, BAD_BIND);
    EXPECT(has_logged("key 0x1203 cannot be changed: it must be free, and is in use"));
}

static void mistakes(void)
{
    start();
    transfer(RC_A, WRITE, BUS_KEY, TARGET, HOLE + 8);
    expect_completion(SEND_FAILED, RC_A, BAD_PROTECTION);
    EXPECT(has_logged("send WQE 0 of QP 0x100 fails with syndrome 0x04") &&
           has_logged("bus address 0x28008 is not in the guest's memory"));

    transfer(RC_SRQ, READ, BUS_KEY, SOURCE, ROM);
    expect_completion(SEND_FAILED, RC_SRQ, BAD_PROTECTION);
    EXPECT(has_logged("bus address 0x29000 is mapped only for reading"));

    begin(RC_B, SEND, 2, 0);
    put(1U << 31 | 13, 4);
    play(STEP_SEND);
    expect_completion(SEND_FAILED, RC_B, BAD_OPERATION);
    EXPECT(has_logged("an inline byte_count is 13, and ctrl.ds leaves room for 12"));

    write_register(FIRST_UAR_AT + PAGE + 0x804, FIRST_QPN << 8);
    EXPECT(has_logged("UAR 0x11 has no QP or SQ 0x100"));
}

static void send_to_the_srq(void)
{
    receive(SRQ, TARGET);
    begin(RC_SRQ, SEND, 1, 0);
    play(STEP_SEND);
}

static void rings(void)
{
    enum { ARM = FIRST_UAR_AT + 0x20, SRQ_LIMIT = 0x14, CQ_ERROR = 0x04, NEW_BUFFER = DATA + PAGE };

    start();
    write_register(ARM, 0);
    write_register(ARM + 4, SMALL_CQ);
    DO(FW_MODIFY_RMP, 272, NUMBER(queue_number(SRQ)), {0x80, 64, 1}, {0x2b0, 16, 1});
    send_to_the_srq();
    expect_event(SRQ_LIMIT, 6, queue_number(SRQ));
    expect_event(0, 6, SMALL_CQ);
    expect_completion(SENT, RC_SRQ, 0);

    DO(FW_MODIFY_CQ, 280, VARIANT(1), NUMBER(CQ), {0xe3, 5, 4}, {0x880, 64, NEW_BUFFER});
    EXPECT(guest.ram[CQ_BUFFERS + 2 * BLOCK - 1] >> 4 == RESIZED);
    send_to_the_srq();
    EXPECT(load_be24(guest.ram + NEW_BUFFER + 2 * BLOCK + 57) == queue_number(RC_SRQ));

    send_to_the_srq();
    expect_event(CQ_ERROR, 0, SMALL_CQ);
    EXPECT(has_logged("CQ 0x2 fails: it is full"));
}

enum { HEADERS = 54 };

static void put_tcp_headers(uint8_t last_of_mac)
{
    put_bytes(our_mac, 5), put(last_of_mac, 1), put_bytes(our_mac, 6), put(0x0800, 2);
    put(0x4500, 2), put(0, 6), put(64 << 8 | 6, 2), put(0, 2);
    put(0x420995bb, 4), put(0xa18e6450, 4);
    put(2794, 2), put(1766, 2), put(0, 8), put(0x5010, 2), put(0, 6);
}

static void send_in_segments(uint8_t last_of_mac)
{
    enum { CHECKSUMS = 0xc0, SEGMENT_SIZE = 25 };

    begin(SQ, LSO, 7, 0);
    put(0, 4), put(CHECKSUMS << 8, 2), put(SEGMENT_SIZE, 2), put(0, 4), put(HEADERS, 2);
    put_tcp_headers(last_of_mac);
    put(0, 8), put(0, 4);
    put_pointer(BUS_KEY, SOURCE, sizeof(text));
    play(STEP_SEND);
}

static void frames(void)
{
    start();
    send_in_segments(9);
    expect_completion(SENT, SQ, 0);
    EXPECT(guest.frames_out == 2);

    receive(RQ, TARGET);
    receive(RQ, TARGET + PAGE);
    send_in_segments(our_mac[5]);
    expect_completion(SENT, SQ, 0);

    /* The segment's size is odd. Its IP header adds up to nothing, and its TCP part to this. */
    const uint8_t *entry = expect_completion(GOT_SEND, RQ, 0);
    uint32_t pseudo_header = 0x4209 + 0x95bb + 0xa18e + 0x6450 + 6 + 45;

    EXPECT(load_be32(entry + 44) == HEADERS + 25 && entry[28] == 7 && entry[16]);
    EXPECT((load_be16(entry + 20) + pseudo_header) % UINT16_MAX == 0);
    expect_completion(GOT_SEND, RQ, 0);
    EXPECT(strcmp((char *)guest.ram + TARGET + PAGE + HEADERS, text + 25) == 0);

    receive(RQ, TARGET);
    for (uint8_t last_of_mac = 2; last_of_mac > 0; last_of_mac--) {
        put(0, 1);
        put_tcp_headers(last_of_mac);
        play(STEP_FRAME);
    }
    expect_completion(GOT_SEND, RQ, 0);
    EXPECT(guest.ram[TARGET + 5] == our_mac[5]);
    DO(FW_QUERY_FLOW_COUNTER, 32, {0xe0, 32, 1});
    EXPECT(load_be64(guest.answer + 16) == 3);
}

void target_make_seeds(void)
{
    seed("booting", booting);
    seed("objects", objects);
    seed("messages", messages);
    seed("atomics", atomics);
    seed("keys", keys);
    seed("mistakes", mistakes);
    seed("rings", rings);
    seed("frames", frames);
}
