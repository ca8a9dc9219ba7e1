/* Send entries in the format of an mlx5 card, with any bytes and at any place in a queue. */
#include "fuzz.h"

#include "wire/mlx5/send_entry.h"

#include <stdlib.h>

enum { STEP_QUEUE, STEP_ENTRY, STEP_KINDS };
enum { QPN = 0x1234 };

const unsigned target_kinds = STEP_KINDS;

static struct mlx5_send_place place;
static struct mlx5_send send;
static struct mlx5_flaw flaw;

static void check_pieces(const uint8_t *entry, size_t size)
{
    bool fetches = send.opcode >= MLX5_DO_READ && send.opcode <= MLX5_DO_FETCH_ADD;
    uint64_t length = 0, inline_end = MLX5_UNIT;

    REQUIRE(send.piece_count <= MLX5_MAX_PIECES && send.piece_count < size / MLX5_UNIT);
    for (const struct mlx5_piece *piece = send.pieces; piece < send.pieces + send.piece_count;
         piece++) {
        REQUIRE(piece->length);
        length += piece->length;
        if (!piece->is_inline)
            continue;
        REQUIRE(!fetches && piece->address > inline_end);
        REQUIRE(range_fits(piece->address, piece->length, size));
        /* A frame's headers and a key's list have their sizes elsewhere. */
        if (place.transport != MLX5_ON_ETHERNET && send.opcode != MLX5_DO_CHANGE_KEY)
            REQUIRE(load_be32(entry + piece->address - 4) == (piece->length | 1U << 31));
        inline_end = piece->address + piece->length;
    }
    REQUIRE(length == send.length);
}

/* What we would give a program for the same address must mean the same. */
static void check_vector(void)
{
    uint8_t bytes[MLX5_VECTOR_SIZE];
    struct mlx5_vector again;

    send.vector.path.protocol = place.is_infiniband ? WIRE_INFINIBAND : WIRE_ROCE_V2;
    mlx5_vector_encode(bytes, &send.vector.path);
    bytes[8] |= 0x80;
    mlx5_vector_decode(&again, bytes, place.is_infiniband);
    REQUIRE(wire_gid_equal(&again.path.remote, &send.vector.path.remote));
    REQUIRE(again.path.remote_lid == send.vector.path.remote_lid);
    REQUIRE(again.path.gid_index == send.vector.path.gid_index);
    REQUIRE(again.path.service_level == send.vector.path.service_level);
    REQUIRE(again.path.flow_label == send.vector.path.flow_label);
}

static void decode(struct input *input)
{
    uint8_t first[MLX5_BLOCK];
    char text[128];

    place.posted = 1 + take(input, 1);
    take_bytes(&(struct input){input->bytes, input->size}, first, sizeof(first));

    uint32_t blocks = mlx5_send_blocks(first, &place);
    size_t size = (size_t)blocks * MLX5_BLOCK;

    REQUIRE(blocks >= 1 && blocks <= place.posted && size <= MLX5_MAX_ENTRY_SIZE);

    uint8_t *entry = take_block(input, size);

    flaw = mlx5_send_decode(&send, entry, &place);
    if (flaw.kind) {
        REQUIRE(strlen(mlx5_explain(flaw, text, sizeof(text))) < sizeof(text) - 1);
        REQUIRE(strstr(text, "ctrl.") || strstr(text, "av.") || strstr(text, "byte_count") ||
                strstr(text, "eth.") || strstr(text, "umr."));
    } else {
        REQUIRE(load_be16(entry + 1) == place.counter && load_be24(entry + 4) == QPN);
        check_pieces(entry, size);
        if (mlx5_has_vector(place.transport, send.opcode))
            check_vector();
    }
    place.counter += blocks;
    free(entry);
}

void target_prepare(void)
{
}

void target_start(void)
{
    place = (struct mlx5_send_place){.qpn = QPN, .changes_keys = true};
}

void target_step(unsigned kind, struct input *input)
{
    if (kind == STEP_ENTRY) {
        decode(input);
        return;
    }
    place.transport = take(input, 1) % MLX5_TRANSPORTS;
    place.is_infiniband = take(input, 1) & 1;
    place.counter = take(input, 2);
}

void target_finish(void)
{
}

static void put_control(uint8_t opcode, uint8_t units)
{
    put(15, 1);
    put(place.counter << 8 | opcode, 4);
    put(QPN << 8 | units, 4);
    put(8, 4);
    put(0x11223344, 4);
}

static void put_pointer(uint32_t length)
{
    put(length, 4);
    put(0x9c01, 4);
    put(0x7f0000001000, 8);
}

static void put_inline(void)
{
    put(1U << 31 | 12, 4);
    put_bytes("twelve bytes", 12);
}

static void connected(void)
{
    put_control(MLX5_DO_SEND_IMMEDIATE, 6);
    put_inline();
    for (int i = 0; i < 4; i++)
        put_pointer(100);
    play(STEP_ENTRY);
    EXPECT(!flaw.kind && send.length == 412 && send.immediate == 0x11223344 && send.is_signaled);

    put_control(MLX5_DO_COMPARE_SWAP, 4);
    put(0x1000, 8), put(0x4200ULL << 32, 8);
    put(1, 8), put(2, 8);
    put_pointer(8);
    play(STEP_ENTRY);
    EXPECT(!flaw.kind && send.remote_key == 0x4200 && send.swap_add == 1 && send.compare == 2);

    put_control(MLX5_DO_SEND, 34);
    for (int i = 0; i < 33; i++)
        put_pointer(1);
    play(STEP_ENTRY);
    EXPECT(flaw.kind == MLX5_FLAW_PIECES);
}

static void datagrams(void)
{
    for (uint8_t is_infiniband = 0; is_infiniband < 2; is_infiniband++) {
        PLAY(STEP_QUEUE, MLX5_ON_UD, is_infiniband, 0xff, 0xff);
        put_control(MLX5_DO_SEND, 5);
        put(0x1111ULL << 32, 8), put(1U << 31 | 0x42, 4), put(7, 4);
        put(0, 8), put(64, 4), put(1 << 30 | 3 << 20, 4);
        put(0xfe80ULL << 48, 8), put(1, 8);
        put_inline();
        play(STEP_ENTRY);
        EXPECT(!flaw.kind && send.vector.qpn == 0x42 && send.vector.path.gid_index == 3);
    }
}

void target_make_seeds(void)
{
    seed("connected", connected);
    seed("datagrams", datagrams);
}
