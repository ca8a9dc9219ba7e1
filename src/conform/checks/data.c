/* Every byte of every operation, between two processes. */
#include "conform/work.h"

#include <endian.h>

#define GROUP  "data"
#define SOURCE MAN("ibv_post_send") "; " MAN("ibv_poll_cq")
#define RULE(operation)                                                                            \
    operation " moves exactly its bytes, at any alignment and through any SGE lists, and its "     \
              "completions describe it."

enum { MAX_LENGTHS = 16, GAP = 61, SLACK = 1024 };

static const struct size_class {
    const char *name;
    enum { BYTES, FROM_INLINE_LIMIT, FROM_MTU } origin;
    size_t count;
    long lengths[MAX_LENGTHS];
} size_classes[] = {
    {"empty", BYTES, 1, {0}},
    {"tiny", BYTES, 12, {1, 2, 3, 4, 5, 7, 8, 9, 31, 63, 64, 65}},
    {"inline-limit", FROM_INLINE_LIMIT, 3, {-1, 0, 1}},
    {"up-to-mtu", FROM_MTU, 5, {-41, -4, -3, -1, 0}},
    {"past-mtu", FROM_MTU, 8, {1, 3, 4, 1024, 4095, 4096, 4097, 8193}},
    {"kilobytes", BYTES, 8, {8191, 8192, 16384, 32769, 65535, 65536, 131075, 262144}},
    {"megabytes", BYTES, 2, {1048576, 3158073}},
};
enum { CLASSES_WITHIN_MTU = 4 };

/* Where a message lies in a buffer. */
struct layout {
    int count;
    struct {
        size_t offset, length;
    } pieces[USUAL_SGES];
};

/* Unequal pieces with gaps between them, in falling order of address. */
static struct layout lay_out(size_t length, size_t start, int count)
{
    struct layout layout = {.count = (size_t)count < length ? count : (int)length};

    for (int i = 0; i < layout.count; i++) {
        size_t after = layout.count - 1 - i, piece = after ? 1 + (length - after - 1) / 3 : length;

        length -= piece;
        layout.pieces[i].offset = start + length + after * GAP;
        layout.pieces[i].length = piece;
    }
    return layout;
}

static int to_sges(const struct end *end, const struct layout *layout, struct ibv_sge *sges)
{
    for (int i = 0; i < layout->count; i++)
        sges[i] = sge_at(end, layout->pieces[i].offset, layout->pieces[i].length);
    return layout->count;
}

static void scatter(uint8_t *buffer, const struct layout *layout, const uint8_t *message)
{
    for (int i = 0; i < layout->count; message += layout->pieces[i++].length)
        memcpy(buffer + layout->pieces[i].offset, message, layout->pieces[i].length);
}

struct transfer {
    struct end *end;
    enum ibv_wr_opcode opcode;
    size_t length;
    struct layout at_a, at_b;
    uint8_t *message, *image;
};

static bool has_immediate(enum ibv_wr_opcode opcode)
{
    return opcode == SEND_IMM || opcode == WRITE_IMM;
}

static bool is_send(enum ibv_wr_opcode opcode)
{
    return opcode == SEND || opcode == SEND_IMM;
}

static void prepare_receive(const struct transfer *transfer)
{
    struct end *end = transfer->end;
    struct ibv_sge sges[1 + USUAL_SGES];
    int count = 0;

    if (end->transport == UD)
        sges[count++] = sge_at(end, end->size, GRH_SIZE);
    if (is_send(transfer->opcode))
        count += to_sges(end, &transfer->at_b, sges + count);
    MUST(try_post_recv(end, 1, sges, count));
}

static void request_transfer(const struct transfer *transfer)
{
    enum ibv_wr_opcode opcode = transfer->opcode;
    struct end *end = transfer->end;
    struct ibv_send_wr *wr = request(end, opcode, 2, transfer->at_b.pieces[0].offset, 0);

    wr->num_sge = to_sges(end, &transfer->at_a, wr->sg_list);
    struct ibv_wc wc = perform(end, wr);
    if (opcode == READ) {
        EXPECT_EQ(wc.opcode, IBV_WC_RDMA_READ);
        EXPECT_EQ(wc.byte_len, transfer->length);
    } else {
        EXPECT_EQ(wc.opcode, is_send(opcode) ? IBV_WC_SEND : IBV_WC_RDMA_WRITE);
    }
    /* On UC, only a message behind a WRITE tells that it has arrived. */
    if (opcode == WRITE && end->transport == UC)
        perform_op(end, SEND, 0, 0);
}

static void expect_arrival(const struct transfer *transfer)
{
    enum ibv_wr_opcode opcode = transfer->opcode;
    struct ibv_wc wc = expect_received(transfer->end, 1, opcode == WRITE ? 0 : transfer->length);

    EXPECT_EQ(wc.opcode, opcode == WRITE_IMM ? IBV_WC_RECV_RDMA_WITH_IMM : IBV_WC_RECV);
    EXPECT_EQ(wc.wc_flags & IBV_WC_WITH_IMM, has_immediate(opcode) ? IBV_WC_WITH_IMM : 0);
    if (has_immediate(opcode))
        EXPECT_EQ(be32toh(wc.imm_data), IMMEDIATE);
}

static void run_transfer(const struct transfer *transfer, uint32_t seed)
{
    struct end *end = transfer->end;
    enum ibv_wr_opcode opcode = transfer->opcode;
    const struct layout *mine = self.side == A ? &transfer->at_a : &transfer->at_b;
    bool receives =
        self.side == B && (is_send(opcode) || opcode == WRITE_IMM || end->transport == UC);
    size_t span = transfer->length + SLACK;

    fill(transfer->message, transfer->length, seed);
    memset(transfer->image, 0, span);
    scatter(transfer->image, mine, transfer->message);
    if (self.side == (opcode == READ ? B : A))
        memcpy(end->buffer, transfer->image, span);
    else
        memset(end->buffer, 0, span);
    if (receives)
        prepare_receive(transfer);
    ON (A)
        request_transfer(transfer);
    if (receives)
        expect_arrival(transfer);
    expect_same(end->buffer, transfer->image, span);
}

static void check_size_class(enum ibv_wr_opcode opcode)
{
    static const struct {
        size_t start_at_a, start_at_b;
        int pieces_at_a, pieces_at_b;
    } shapes[] = {{0, 0, 1, 1}, {3, 129, 1, 1}, {7, 1, 4, 3}};
    const struct size_class *class = self.row;
    size_t size = class->lengths[class->count - 1] + dev.mtu + 4 * KIB;
    struct transfer transfer = {
        .end = CONNECT(.size = size, .inline_size = 64),
        .opcode = opcode,
        .message = allocate(size),
        .image = allocate(size),
    };
    size_t origin = class->origin == FROM_MTU ? dev.mtu : 0;

    if (class->origin == FROM_INLINE_LIMIT)
        origin = transfer.end->cap.max_inline_data < dev.mtu ? transfer.end->cap.max_inline_data
                                                             : dev.mtu - 1;
    for (size_t i = 0; i < class->count * COUNT(shapes); i++) {
        size_t length = origin + class->lengths[i / COUNT(shapes)], shape = i % COUNT(shapes);

        transfer.length = length;
        transfer.at_a = lay_out(length, shapes[shape].start_at_a, shapes[shape].pieces_at_a);
        transfer.at_b = lay_out(length, shapes[shape].start_at_b,
                                is_send(opcode) ? shapes[shape].pieces_at_b : 1);
        during("%zu bytes, in %d and %d pieces", length, transfer.at_a.count, transfer.at_b.count);
        run_transfer(&transfer, i + 1);
    }
    expect_empty(transfer.end->recv_cq);
}

CHECK(send, PAIR | RC | UC | XRC, RULE("A SEND"), SOURCE, ROWS(size_classes))
{
    check_size_class(SEND);
}

CHECK(send_imm, PAIR | RC | UC, RULE("A SEND with immediate"), SOURCE, ROWS(size_classes))
{
    check_size_class(SEND_IMM);
}

CHECK(datagram, PAIR | UD, RULE("A datagram"), SOURCE, FIRST_ROWS(size_classes, CLASSES_WITHIN_MTU))
{
    check_size_class(SEND);
}

CHECK(datagram_imm, PAIR | UD, RULE("A datagram with immediate"), SOURCE,
      FIRST_ROWS(size_classes, CLASSES_WITHIN_MTU))
{
    check_size_class(SEND_IMM);
}

CHECK(write, PAIR | RC | UC, RULE("A WRITE"), SOURCE, ROWS(size_classes))
{
    check_size_class(WRITE);
}

CHECK(write_imm, PAIR | RC | UC | XRC, RULE("A WRITE with immediate"), SOURCE, ROWS(size_classes))
{
    check_size_class(WRITE_IMM);
}

CHECK(read, PAIR | RC | XRC, RULE("A READ"), SOURCE, ROWS(size_classes))
{
    check_size_class(READ);
}

CHECK(every_path_mtu, PAIR | RC | UC, "Data arrives whole at each path MTU up to the port's.",
      MAN("ibv_modify_qp"))
{
    struct end *end = OPEN();

    for (enum ibv_mtu mtu = IBV_MTU_256; mtu <= dev.port.active_mtu; mtu++) {
        during("MTU %d", 128 << mtu);
        end->attr.path_mtu = mtu;
        end_reconnect(end);
        ON (B)
            post_recv(end, 1, 0, 10000);
        ON (A) {
            fill(end->buffer, 9999, mtu);
            perform_op(end, SEND, 0, 9999);
        }
        ON (B) {
            expect_received(end, 1, 9999);
            expect_bytes(end->buffer, 9999, mtu);
        }
        if (self.transport == RC && self.side == A)
            perform_op(end, READ, 0, 9999);
        expect_bytes(end->buffer, 9999, mtu);
    }
}

CHECK(widest_lists, PAIR, "Gather and scatter lists of nearly max_sge entries keep their order.",
      MAN("ibv_query_device"))
{
    /* Some devices give up two entries to the request's own header. */
    int count = dev.attr.max_sge < 64 ? dev.attr.max_sge - 2 : 62;
    size_t piece = 501;
    struct end *end = CONNECT(.sges = count);
    struct ibv_sge sges[64];

    for (int i = 0; i < count; i++)
        sges[i] = sge_at(end, (count - 1 - i) * piece, piece);
    ON (B)
        MUST(try_post_recv(end, 1, sges, count));
    ON (A) {
        struct ibv_send_wr *wr = request(end, SEND, 1, 0, 0);

        fill(end->buffer, count * piece, 1);
        wr->sg_list = sges;
        wr->num_sge = count;
        perform(end, wr);
    }
    ON (B) {
        expect_received(end, 1, count * piece);
        expect_bytes(end->buffer, count * piece, 1);
    }
}

CHECK(receive_larger_than_message, PAIR | RC | UC | UD,
      "A receive's bytes beyond the message are left alone.", MAN("ibv_post_recv"))
{
    struct end *end = CONNECT();

    ON (B)
        post_recv(end, 1, 0, end->size);
    ON (A) {
        fill(end->buffer, 256, 1);
        perform_op(end, SEND, 0, 101);
    }
    ON (B) {
        expect_received(end, 1, 101);
        expect_bytes(end->buffer, 101, 1);
        expect_bytes(end->buffer + 101, end->size - 101, BLANK);
    }
}

CHECK(within_one_process, SOLO | RC | UC, "A QP may be connected to itself.", MAN("ibv_modify_qp"))
{
    struct end *end = CONNECT(.size = 2 * MIB);

    fill(end->buffer, MIB, 1);
    post_recv(end, 1, MIB, MIB);
    perform_op(end, SEND, 0, MIB);
    expect_received(end, 1, MIB);
    expect_bytes(end->buffer + MIB, MIB, 1);
}
