/* The segment that raw QPs are on, and the frames that they send. */
#include "adapter/injection.h"
#include "adapter/raw/raw.h"
#include "base/clock.h"
#include "ethernet/offload.h"
#include "link/ether/ether.h"

#include <pthread.h>
#include <stdlib.h>

/* By default a limited QP may make up for this much time, since timers fire late. */
#define USUAL_BURST_TIME MILLISECOND

/* Its scope is interface-local, so it never goes on a wire (RFC 4291, 2.7). */
const struct wire_gid raw_group = {{0xff, 0x11, [13] = 'r', 'a', 'w'}};

static int open_tap(struct shard *shard, struct link **tap)
{
    const char *name = shard->adapter->config.settings->tap;
    int cancel_state;

    pthread_setcancelstate(PTHREAD_CANCEL_DISABLE, &cancel_state);

    int error = *name ? ether_open_tap(&shard->owner, name, tap) : 0;

    pthread_setcancelstate(cancel_state, NULL);
    if (error)
        log_error("cannot open the tap %s: %s", name,
                  error == -EBUSY ? "another process has it open" : strerror(-error));
    return error;
}

int raw_enter(struct adapter *adapter)
{
    if (!adapter->segment) {
        struct raw_segment *segment = calloc(1, sizeof(*segment));
        int error = segment ? open_tap(adapter->shards[0], &segment->tap) : -ENOMEM;

        if (error) {
            free(segment);
            return error;
        }
        list_init(&segment->rules);
        adapter->segment = segment;
        adapter_unite(adapter);
    }
    adapter->segment->qp_count++;
    return 0;
}

void raw_leave(struct adapter *adapter)
{
    struct raw_segment *segment = adapter->segment;

    if (--segment->qp_count)
        return;
    if (segment->tap)
        segment->tap->ops->close(segment->tap);
    free(segment);
    adapter->segment = NULL;
}

static uint64_t time_for(const struct raw_qp *raw, uint64_t bytes)
{
    return bytes * 8 * MILLISECOND / raw->kilobits_per_second;
}

static bool is_too_early(struct raw_qp *raw)
{
    uint64_t now = clock_now();
    uint64_t burst = raw->burst_bytes ? time_for(raw, raw->burst_bytes) : USUAL_BURST_TIME;

    raw->next_frame_at = MAX(raw->next_frame_at, now - MIN(burst, now));
    if (raw->next_frame_at > now)
        link_retry_at(&shard_of_qp(raw->qp)->owner, raw->next_frame_at);
    return raw->next_frame_at > now;
}

/* Returns false for a large send that is not TCP. */
static bool apply_offloads(const struct hca_send *send, uint32_t offset, uint8_t *bytes,
                           size_t size)
{
    struct wire_frame frame;

    if (send->operation == HCA_SEGMENTED_SEND) {
        size_t part = size - send->segments.header_size;
        struct tcp_segment segment = {send->segments.header_size, offset, part,
                                      offset / send->segments.size, offset + part == send->length};

        if (!offload_fit_headers(&segment, bytes))
            return false;
    }
    if ((send->flags & HCA_CHECKSUMS) && !wire_frame_parse(&frame, bytes, size)) {
        offload_fill_ip_checksum(&frame, bytes);
        offload_fill_transport_checksum(&frame, bytes);
    }
    return true;
}

int raw_transmit(struct hca_qp *qp, const struct hca_send *send, uint32_t offset, uint8_t *frame,
                 size_t size)
{
    struct raw_qp *raw = container_of(qp, struct shard_qp, hca)->raw;
    struct shard *shard = shard_of_qp(raw->qp);
    struct link *fabric = &shard->shm.link, *tap = shard->adapter->segment->tap;
    /* With no protocol, nobody takes it for the path of a RoCE packet. */
    struct wire_path path = {.remote = raw_group, .port = qp->shared->attributes.port};
    struct wire_packet packet = {.opcode = WIRE_UD | WIRE_SEND_ONLY,
                                 .dest_qpn = FRAME_QPN,
                                 .source_qpn = qp->shared->qpn,
                                 .qkey = raw->domain,
                                 .length = MAX(size, WIRE_MIN_FRAME_SIZE)};

    if ((raw->kilobits_per_second && is_too_early(raw)) ||
        !fabric->ops->has_room(fabric, &path, packet.length))
        return -EAGAIN;
    if (!apply_offloads(send, offset, frame, size))
        return -EBADMSG;
    memset(frame + size, 0, packet.length - size);
    if (raw->kilobits_per_second)
        raw->next_frame_at += time_for(raw, packet.length);
    if (!shard->adapter->config.ports[path.port]->is_up) {
        qp->counters->port_xmit_discards++;
        return 0;
    }
    injection_capture_frame(shard, frame, packet.length);
    fabric->ops->send(fabric, &path, &packet, &(struct iovec){frame, packet.length}, 1);
    if (tap && tap->ops->send_frame(tap, frame, packet.length))
        qp->counters->port_xmit_discards++;
    return 0;
}
