#include "link/shm/ring.h"

#include <errno.h>

/*
 * A slot's body is an optional ACK, then a packet's headers, then its *tail*: a path or a reference
 * if it has one, and the payload. A tail that does not fit is in the data area, and the slot holds
 * its offset and size.
 */
enum {
    HAS_ACK = 1 << 0,
    HAS_PATH = 1 << 1,
    HAS_REFERENCE = 1 << 2,
    TAIL_IS_OUTSIDE = 1 << 3,
    IS_RELAYED = 1 << 4,
    BURST_MTU_SHIFT = 5, /* three bits: 0, or the MTU as 128 << n */
};

struct tail_place {
    uint32_t offset, size;
};

struct reference_record {
    struct wire_reference reference;
    uint32_t length;
};

enum {
    BODY_SIZE = sizeof(((struct ring_slot *)NULL)->body),
    PATH_ROOM = CACHE_LINE,
    /* Kept for ACKs and the connection manager, which bulk traffic must not shut out. */
    URGENT_SLOTS = 64,
    URGENT_DATA = 16 << 10,
    BATCH_BYTES = 256 << 10,
    SLOTS_AHEAD = 2,
};

_Static_assert(sizeof(struct wire_path) <= PATH_ROOM, "a path fits its room");
_Static_assert(WIRE_MAX_HEADERS_SIZE + sizeof(struct tail_place) <= BODY_SIZE,
               "headers fit a slot");

static void see_consumer(struct ring_producer *producer)
{
    uint32_t consumed = atomic_load(&producer->ring->consumed);

    if (consumed - producer->consumed - 1 >= producer->produced - producer->consumed)
        return; /* unchanged, or out of range */
    producer->consumed = consumed;
    producer->data_consumed = producer->data_produced_by[(consumed - 1) % RING_SLOTS];
}

bool ring_has_passed(struct ring_producer *producer, uint32_t produced)
{
    see_consumer(producer);
    return produced - producer->consumed - 1 >= producer->produced - producer->consumed;
}

bool ring_is_quiet(const struct ring *ring)
{
    if (atomic_load(&ring->ack_is_coming))
        return false;

    uint32_t consumed = atomic_load(&ring->consumed);

    return atomic_load(&ring->slots[consumed % RING_SLOTS].sequence) != (uint16_t)(consumed + 1);
}

/* Where the next tail goes: it must not wrap around. */
static uint32_t next_data_position(const struct ring_producer *producer, uint32_t size)
{
    uint32_t position = producer->data_produced;

    return position % RING_DATA_SIZE + size > RING_DATA_SIZE ? ALIGN_UP(position, RING_DATA_SIZE)
                                                             : position;
}

static ALWAYS_INLINE bool is_ack(const struct wire_packet *packet)
{
    return (packet->opcode & WIRE_OPERATION_MASK) == WIRE_ACK;
}

static uint32_t slots_wanted(const struct ring_producer *producer)
{
    return producer->produced + producer->holds_ack + 1 - producer->consumed;
}

static bool fits(const struct ring_producer *producer, uint32_t length, bool is_urgent)
{
    uint32_t slots = slots_wanted(producer);
    uint32_t size = PATH_ROOM + length;
    uint32_t data = next_data_position(producer, size) + size - producer->data_consumed;

    return is_urgent ? slots <= RING_SLOTS && data <= RING_DATA_SIZE
                     : slots <= RING_SLOTS - URGENT_SLOTS && data <= RING_DATA_SIZE - URGENT_DATA;
}

bool ring_has_room(struct ring_producer *producer, uint32_t length, bool is_urgent)
{
    if (likely(fits(producer, length, is_urgent)))
        return true;
    see_consumer(producer);
    if (fits(producer, length, is_urgent))
        return true;
    if (!atomic_load(&producer->ring->producer_waits))
        atomic_store(&producer->ring->producer_waits, true);
    see_consumer(producer);
    return fits(producer, length, is_urgent);
}

static uint32_t claim_data(struct ring_producer *producer, uint32_t size)
{
    uint32_t position = next_data_position(producer, size);

    /* An empty ring goes back to the start of the data area, so light traffic touches few pages. */
    if (position / RING_MAX_BURST != (position + size) / RING_MAX_BURST &&
        ring_has_passed(producer, producer->produced))
        position = producer->data_consumed = ALIGN_UP(position, RING_DATA_SIZE);
    producer->data_produced = position + ALIGN_UP(size, CACHE_LINE);
    return position % RING_DATA_SIZE;
}

/*
 * The cache line is in the consumer's cache since the last lap, and a store would wait to get it.
 */
static void prefetch_for_writing(const void *line)
{
#ifdef __x86_64__
    __asm__("prefetchw %0" : : "m"(*(const char *)line)); /* the builtin needs -mprfchw */
#else
    __builtin_prefetch(line, 1);
#endif
}

void ring_expect_send(struct ring_producer *producer)
{
    prefetch_for_writing(&producer->ring->slots[producer->produced % RING_SLOTS]);
}

/* Starts the next slot, with the ACK that is held, if any. Returns how much of the body that took.
 */
static ALWAYS_INLINE size_t start_slot(struct ring_producer *producer, struct ring_slot **slot)
{
    *slot = &producer->ring->slots[producer->produced % RING_SLOTS];
    if (!producer->holds_ack)
        return 0;
    producer->holds_ack = false;
    (*slot)->ack_target = producer->ack_target;
    memcpy((*slot)->body, producer->ack, RING_ACK_SIZE);
    return RING_ACK_SIZE;
}

static ALWAYS_INLINE void publish(struct ring_producer *producer, struct ring_slot *slot,
                                  uint8_t flags, size_t size)
{
    slot->flags = flags;
    slot->size = size;
    producer->data_produced_by[producer->produced % RING_SLOTS] = producer->data_produced;
    atomic_store_explicit(&slot->sequence, ++producer->produced, memory_order_release);
    atomic_signal_fence(memory_order_seq_cst);
    if (unlikely(atomic_load_explicit(&producer->ring->is_parked, memory_order_relaxed)) &&
        producer->unpark_flag)
        atomic_store_explicit(producer->unpark_flag, true, memory_order_release);
    if (flags & HAS_ACK)
        atomic_store_explicit(&producer->ring->ack_is_coming, false, memory_order_release);
    prefetch_for_writing(&producer->ring->slots[(producer->produced + SLOTS_AHEAD) % RING_SLOTS]);
}

void ring_flush(struct ring_producer *producer)
{
    struct ring_slot *slot;

    if (start_slot(producer, &slot))
        publish(producer, slot, HAS_ACK, RING_ACK_SIZE);
}

static void write_tail(uint8_t *to, const struct wire_packet *packet, const struct wire_path *path,
                       const struct iovec *pieces, unsigned piece_count)
{
    if (packet->reference) {
        memcpy(to, &(struct reference_record){*packet->reference, packet->length},
               sizeof(struct reference_record));
        return;
    }
    if (path) {
        memcpy(to, path, sizeof(*path));
        to += PATH_ROOM;
    }
    for (unsigned i = 0; i < piece_count; to += pieces[i++].iov_len)
        memcpy(to, pieces[i].iov_base, pieces[i].iov_len);
}

static ALWAYS_INLINE void hold_ack(struct ring_producer *producer, const struct wire_packet *packet,
                                   uint16_t target)
{
    wire_encode_inline(packet, producer->ack);
    producer->ack_target = target;
    producer->holds_ack = true;
    atomic_store_explicit(&producer->ring->ack_is_coming, true, memory_order_release);
}

/* For what fits a slot, a call of memcpy() would cost more than the copy. */
static ALWAYS_INLINE void copy_small(uint8_t *to, const uint8_t *from, size_t length)
{
    const size_t word = sizeof(uint64_t);

    if (length < word) {
        for (size_t i = 0; i < length; i++)
            ((volatile uint8_t *)to)[i] = from[i];
        return;
    }
    for (size_t i = 0; i + word < length; i += word) {
        memcpy(to + i, from + i, word);
        atomic_signal_fence(
            memory_order_seq_cst); /* or the compiler turns this loop into memcpy() */
    }
    memcpy(to + length - word, from + length - word, word);
}

ALWAYS_INLINE bool ring_send_small(struct ring_producer *producer, const struct wire_packet *packet,
                                   uint16_t target, const void *payload)
{
    size_t length = packet->length, start = producer->holds_ack ? RING_ACK_SIZE : 0;
    size_t size = start + wire_headers_size(packet->opcode) + length;

    if (unlikely(size > BODY_SIZE || slots_wanted(producer) > RING_SLOTS - URGENT_SLOTS))
        return false;
    if (is_ack(packet)) {
        if (!start)
            hold_ack(producer, packet, target);
        return !start;
    }

    struct ring_slot *slot;

    start_slot(producer, &slot);
    slot->packet_target = target;
    wire_encode_inline(packet, slot->body + start);
    if (length)
        copy_small(slot->body + size - length, payload, length);
    publish(producer, slot, start ? HAS_ACK : 0, size);
    return true;
}

int ring_send(struct ring_producer *producer, const struct wire_packet *packet,
              const struct link_envelope *envelope, const struct iovec *pieces,
              unsigned piece_count)
{
    bool is_held = is_ack(packet) && !envelope->path;
    size_t headers_size = wire_headers_size(packet->opcode);

    if (!ring_has_room(producer, packet->reference ? 0 : packet->length,
                       is_held || envelope->is_urgent))
        return -EAGAIN;
    if (is_held) {
        ring_flush(producer);
        hold_ack(producer, packet, envelope->target);
        return 0;
    }

    uint32_t tail_size = packet->reference ? sizeof(struct reference_record)
                                           : packet->length + (envelope->path ? PATH_ROOM : 0);

    if (producer->holds_ack && RING_ACK_SIZE + headers_size + sizeof(struct tail_place) > BODY_SIZE)
        ring_flush(producer);

    size_t headers_end = (producer->holds_ack ? RING_ACK_SIZE : 0) + headers_size;
    bool is_outside = headers_end + tail_size > BODY_SIZE;
    uint8_t flags =
        (producer->holds_ack ? HAS_ACK : 0) | (is_outside ? TAIL_IS_OUTSIDE : 0) |
        (packet->reference ? HAS_REFERENCE
         : envelope->path  ? HAS_PATH
                           : 0) |
        (envelope->is_relayed ? IS_RELAYED : 0) |
        (packet->burst_mtu ? __builtin_ctz(packet->burst_mtu / 128) << BURST_MTU_SHIFT : 0);
    struct tail_place place = {is_outside ? claim_data(producer, tail_size) : 0, tail_size};
    struct ring_slot *slot;

    /* The consumer may be spinning on the slot, so that is written last, and in one go. */
    if (is_outside)
        write_tail(producer->ring->data + place.offset, packet, envelope->path, pieces,
                   piece_count);

    size_t start = start_slot(producer, &slot);

    slot->packet_target = envelope->target;
    wire_encode(packet, slot->body + start);
    if (is_outside)
        memcpy(slot->body + headers_end, &place, sizeof(place));
    else
        write_tail(slot->body + headers_end, packet, envelope->path, pieces, piece_count);
    publish(producer, slot, flags, headers_end + (is_outside ? sizeof(place) : tail_size));
    return 0;
}

/* A packet out of a slot, with the copies that it points to. */
struct unpacked {
    struct wire_packet packet;
    struct link_envelope envelope;
    struct wire_path path;
    struct reference_record record;
};

static ALWAYS_INLINE bool unpack(const struct ring *ring, const uint8_t *bytes, size_t size,
                                 uint8_t flags, struct unpacked *out)
{
    int headers_size = wire_decode_headers(&out->packet, bytes, size);

    if (headers_size < 0)
        return false;
    bytes += headers_size;
    size -= headers_size;

    if (flags & TAIL_IS_OUTSIDE) {
        struct tail_place place;

        if (size != sizeof(place))
            return false;
        memcpy(&place, bytes, sizeof(place));
        if (!range_fits(place.offset, place.size, RING_DATA_SIZE))
            return false;
        bytes = ring->data + place.offset;
        size = place.size;
    }
    if (flags & HAS_PATH) {
        if (size < PATH_ROOM)
            return false;
        memcpy(&out->path, bytes, sizeof(out->path));
        out->envelope.path = &out->path;
        bytes += PATH_ROOM;
        size -= PATH_ROOM;
    }
    out->packet.burst_mtu = flags >> BURST_MTU_SHIFT ? 128 << (flags >> BURST_MTU_SHIFT) : 0;
    if (flags & HAS_REFERENCE) {
        if (size != sizeof(out->record))
            return false;
        memcpy(&out->record, bytes, sizeof(out->record));
        out->packet.reference = &out->record.reference;
        out->packet.length = out->record.length;
    } else {
        out->packet.payload = bytes;
        out->packet.length = size;
    }
    return (out->packet.reference || size <= RING_MAX_BURST) &&
           (!out->packet.length || (wire_traits[out->packet.opcode] & WIRE_HAS_PAYLOAD));
}

/* Returns the bytes of payload. */
static OUT_OF_LINE uint32_t deliver_packet(const struct ring *ring, const uint8_t *bytes,
                                           size_t size, uint8_t flags, uint16_t target,
                                           link_deliver *deliver, void *context)
{
    struct unpacked out;

    out.envelope = (struct link_envelope){.target = target, .is_relayed = flags & IS_RELAYED};
    if (unlikely(!unpack(ring, bytes, size, flags, &out))) {
        deliver(context, NULL, &out.envelope);
        return 0;
    }
    deliver(context, &out.packet, &out.envelope);
    return out.packet.length;
}

static ALWAYS_INLINE bool offer_as(uint8_t opcode, const uint8_t *bytes, size_t size,
                                   uint16_t target, link_shortcut *shortcut, void *context)
{
    struct wire_packet packet;
    int headers_size = wire_decode_as(&packet, opcode, bytes, size);

    if (unlikely(headers_size < 0))
        return false;
    if (wire_traits[opcode] & WIRE_HAS_PAYLOAD) {
        packet.payload = bytes + headers_size;
        packet.length = size - headers_size;
    }
    return likely(packet.length == size - headers_size) && shortcut(context, &packet, target);
}

/* The compiler makes the code for each of these opcodes apart, all the way into the engine. */
static ALWAYS_INLINE bool offer(const uint8_t *bytes, size_t size, uint16_t target,
                                link_shortcut *shortcut, void *context)
{
#define CASE(operation)                                                                            \
    case WIRE_RC | (operation):                                                                    \
        return offer_as(WIRE_RC | (operation), bytes, size, target, shortcut, context)

    switch (bytes[0]) {
        CASE(WIRE_SEND_ONLY);
        CASE(WIRE_SEND_ONLY_IMMEDIATE);
        CASE(WIRE_WRITE_ONLY);
        CASE(WIRE_READ_REQUEST);
        CASE(WIRE_READ_RESPONSE_ONLY);
        CASE(WIRE_FETCH_ADD);
        CASE(WIRE_COMPARE_SWAP);
        CASE(WIRE_ATOMIC_ACK);
    default:
        return false;
    }
#undef CASE
}

static ALWAYS_INLINE uint32_t deliver_slot(const struct ring *ring, const struct ring_slot *slot,
                                           link_shortcut *shortcut, link_deliver *deliver,
                                           void *context)
{
    const uint8_t *bytes = slot->body;
    size_t size = slot->size <= BODY_SIZE ? slot->size : 0;

    if (slot->flags & HAS_ACK) {
        if (unlikely(!shortcut || bytes[0] != (WIRE_RC | WIRE_ACK) ||
                     !offer_as(WIRE_RC | WIRE_ACK, bytes, RING_ACK_SIZE, slot->ack_target, shortcut,
                               context)))
            deliver_packet(ring, bytes, RING_ACK_SIZE, 0, slot->ack_target, deliver, context);
        if (size == RING_ACK_SIZE)
            return 0;
        bytes += RING_ACK_SIZE;
        size -= MIN(size, RING_ACK_SIZE);
    }
    if (likely(shortcut && !(slot->flags & ~HAS_ACK) &&
               offer(bytes, size, slot->packet_target, shortcut, context)))
        return 0;
    return deliver_packet(ring, bytes, size, slot->flags, slot->packet_target, deliver, context);
}

ALWAYS_INLINE unsigned ring_receive(struct ring_consumer *consumer, unsigned budget,
                                    link_shortcut *shortcut, link_deliver *deliver, void *context)
{
    struct ring *ring = consumer->ring;
    unsigned count = 0;

    for (uint64_t bytes = 0; count < budget && bytes < BATCH_BYTES && ring_has_packet(consumer);
         count++) {
        struct ring_slot slot;

        __builtin_prefetch(&ring->slots[(consumer->consumed + 1) % RING_SLOTS]);
        /* A private copy, so that what was checked is what is used. */
        memcpy(&slot, consumer->next, sizeof(slot));
        bytes += deliver_slot(ring, &slot, shortcut, deliver, context);
        consumer->next = &ring->slots[++consumer->consumed % RING_SLOTS];
        if (slot.flags & TAIL_IS_OUTSIDE)
            atomic_store_explicit(&ring->consumed, consumer->consumed, memory_order_release);
    }
    atomic_store_explicit(&ring->consumed, consumer->consumed, memory_order_release);
    return count;
}
