#include "link/shm/spill.h"

#include <string.h>

/* The packet's headers and payload follow. */
struct record {
    uint32_t after; /* slots of the ring */
    uint32_t size;  /* of what follows */
    uint16_t target, burst_mtu;
};

int spill_send(struct spill *spill, struct ring_producer *ring, const struct wire_packet *packet,
               uint16_t target, const struct iovec *pieces, unsigned piece_count)
{
    uint64_t extent = atomic_load(&spill->extent);

    if (extent >> 32 == (uint32_t)extent)
        atomic_store(&spill->extent, extent = 0);
    ring_flush(ring);

    size_t headers_size = wire_headers_size(packet->opcode);
    struct record record = {ring->produced, headers_size + packet->length, target,
                            packet->burst_mtu};
    uint64_t size = sizeof(record) + record.size;

    if (!range_fits(extent >> 32, size, SPILL_SIZE))
        return -EAGAIN;

    uint8_t *to = mempcpy(spill->bytes + (extent >> 32), &record, sizeof(record));

    wire_encode(packet, to);
    to += headers_size;
    for (unsigned i = 0; i < piece_count; i++)
        to = mempcpy(to, pieces[i].iov_base, pieces[i].iov_len);
    atomic_fetch_add(&spill->extent, size << 32);
    return 0;
}

static bool decode(const struct record *record, const uint8_t *bytes, struct wire_packet *packet)
{
    int headers_size = wire_decode_headers(packet, bytes, record->size);

    if (headers_size < 0)
        return false;
    packet->payload = bytes + headers_size;
    packet->length = record->size - headers_size;
    packet->burst_mtu = record->burst_mtu;
    return (wire_traits[packet->opcode] & WIRE_IS_RESPONSE) && packet->length <= RING_MAX_BURST &&
           (!packet->length || (wire_traits[packet->opcode] & WIRE_HAS_PAYLOAD)) &&
           !(packet->burst_mtu & (packet->burst_mtu - 1));
}

void spill_receive(struct spill *spill, const struct ring_consumer *ring, link_deliver *deliver,
                   void *context)
{
    uint64_t extent = atomic_load(&spill->extent);
    uint32_t end = MIN(extent >> 32, SPILL_SIZE), start = extent, at = start;
    struct record record;

    while (range_fits(at, sizeof(record), end)) {
        struct wire_packet packet;

        memcpy(&record, spill->bytes + at, sizeof(record));
        /* Stop at a record whose turn has not come. That is at most one ring's length ahead. */
        if (record.after - ring->consumed - 1 < RING_SLOTS)
            break;
        at += sizeof(record);
        record.size = MIN(record.size, end - at);
        deliver(context, decode(&record, spill->bytes + at, &packet) ? &packet : NULL,
                &(struct link_envelope){.target = record.target});
        at += record.size;
    }
    if (at != start)
        atomic_fetch_add(&spill->extent, at - start);
}
