#include "adapter/injection.h"

#include "base/clock.h"
#include "base/descriptor.h"
#include "debug/capture.h"
#include "hca/sequence.h"

#include <errno.h>
#include <stdlib.h>

static pid_t process_of(const struct peer *peer)
{
    return peer ? peer->process ?: -1 : 0;
}

static uint16_t generation_of(const struct hca_qp *qp)
{
    return sequence_generation(sequence_load(qp->shared));
}

static int emit(struct injector *line, const struct outbound *outbound)
{
    struct tap *tap = container_of(line, struct tap, line);
    struct shard *shard = &tap->adapter->shard;

    if (outbound->qpn == WIRE_GSI_QPN) {
        tap->is_emitting = true;

        int error = host_send_gsi(shard, outbound->member, outbound->path,
                                  outbound->pieces->iov_base, outbound->pieces->iov_len);

        tap->is_emitting = false;
        return error == -EAGAIN ? error : 0;
    }

    struct shard_qp *qp = shard_qp_find(shard, outbound->qpn);

    /* A packet that was held is lost with its QP's connection. */
    if (!qp || generation_of(&qp->hca) != outbound->generation)
        return 0;
    return host_link.transmit(&qp->hca, outbound->path, outbound->packet, outbound->pieces,
                              outbound->piece_count);
}

static int send_down_the_line(struct tap *tap, struct outbound outbound, const struct peer *peer)
{
    struct shard *shard = &tap->adapter->shard;
    struct port_counters *counters = &shard->hca.counters[outbound.path->port];

    if (faults_cut_off(tap, outbound.path, process_of(peer))) {
        counters->injected_faults++;
        return 0;
    }
    outbound.faults = &counters->injected_faults;
    outbound.icrc_errors = &counters->icrc_errors;

    int error = injector_send(&tap->line, &outbound, clock_now());

    if (tap->line.held_count)
        shard_deadline_changed(shard);
    return error;
}

/* A datagram to a group is for us too. Its other receivers decide for themselves. */
static const struct peer *destination_of(struct shard_qp *qp, const struct wire_path *path,
                                         const struct wire_packet *packet)
{
    struct adapter *adapter = adapter_of_qp(qp);

    if (qp->hca.type != HCA_UD)
        return qp->peer;
    if (wire_gid_is_multicast(&path->remote))
        return peer_of_member(adapter, adapter->shard.fabric.member);
    return device_with_gid(&path->remote) ? peer_of_number(adapter, packet->dest_qpn) : NULL;
}

static int transmit(struct hca_qp *engine_qp, const struct wire_path *path,
                    const struct wire_packet *packet, const struct iovec *pieces, unsigned count)
{
    struct shard_qp *qp = container_of(engine_qp, struct shard_qp, hca);

    if (qp->is_proxy && shard_qp_find(&adapter_of_qp(qp)->shard, engine_qp->shared->qpn) != qp)
        return host_link.transmit(engine_qp, path, packet, pieces, count);
    return send_down_the_line(adapter_of_qp(qp)->tap,
                              (struct outbound){.qpn = engine_qp->shared->qpn,
                                                .generation = generation_of(engine_qp),
                                                .path = path,
                                                .packet = packet,
                                                .pieces = pieces,
                                                .piece_count = count},
                              destination_of(qp, path, packet));
}

int tap_send_gsi(struct tap *tap, int member, const struct wire_path *path,
                 const struct wire_packet *packet, const struct iovec *piece)
{
    return send_down_the_line(tap,
                              (struct outbound){.qpn = WIRE_GSI_QPN,
                                                .member = member,
                                                .path = path,
                                                .packet = packet,
                                                .pieces = piece,
                                                .piece_count = 1},
                              peer_of_member(tap->adapter, member));
}

static int our_side(const struct peer *peer)
{
    return peer->out.ring != &peer->pair->rings[0];
}

/* A sender that writes to the same file has recorded it already. One at our address is taken to. */
static bool is_recorded(const struct tap *tap, const struct peer *peer,
                        const struct wire_path *path)
{
    if (!peer)
        return device_with_gid(&path->remote);
    return peer->pair->captures[!our_side(peer)] == tap->capture_identity;
}

bool tap_admits(struct tap *tap, const struct peer *peer, const struct wire_path *given,
                const struct wire_packet *packet)
{
    struct shard *shard = &tap->adapter->shard;
    const struct shard_qp *qp = shard_qp_find(shard, packet->dest_qpn);

    if (!given && !qp)
        return true;

    struct wire_path path = given ? *given : qp->hca.shared->attributes.path;
    const struct device *device = device_with_gid(&path.local);

    path.port = device ? device->index : 0;
    if (device && host_sends_by_network(shard, &path))
        peer = NULL; /* it only passed the packet on */
    if (faults_cut_off(tap, &path, process_of(peer))) {
        shard->hca.counters[path.port].injected_faults++;
        return false;
    }
    if (tap->capture_identity && path.roce_version && !is_recorded(tap, peer, &path)) {
        struct iovec payload = {(void *)packet->payload, packet->length};

        path = wire_path_reverse(&path);
        capture_packet(tap->line.capture, &path, packet, &payload, packet->length > 0, false);
    }
    return true;
}

void tap_limit_way(struct peer *peer)
{
    if (!peer->pair || !atomic_load(&peer->pair->is_tapped))
        return;
    peer->route.max_burst = SINGLE_PACKETS;
    peer->route.peer_keys = NULL;
    peer->route.peer_fetches = false;
}

void tap_meet(struct peer *peer)
{
    peer->pair->captures[our_side(peer)] = peer->adapter->tap->capture_identity;
    atomic_store(&peer->pair->is_tapped, true);
    tap_limit_way(peer);
}

static uint64_t advance(struct shard_service *service, uint64_t now)
{
    return injector_advance(&container_of(service, struct tap, service)->line, now);
}

/* What is held is on the wire already, and the end of its sender does not call it back. */
static void exiting(struct shard_service *service)
{
    advance(service, TIME_NEVER - SECOND);
}

struct tap *tap_start(struct adapter *adapter)
{
    struct tap *tap = adapter->tap;

    if (tap || !(tap = adapter->tap = malloc(sizeof(*tap))))
        return tap;
    *tap = (struct tap){
        .adapter = adapter,
        .line = {.rules.seed = adapter->shard.settings->seed, .capture = -1, .emit = emit},
        .link = host_link,
        .service = {.advance = advance, .exiting = exiting},
        .rule_file = -1,
    };
    list_init(&tap->line.held);
    tap->link.transmit = transmit;
    adapter->shard.hca.link = &tap->link;
    shard_add_service(&adapter->shard, &tap->service);
    list_for_each (node, &adapter->peers)
        tap_meet(container_of(node, struct peer, node));
    return tap;
}

int tap_init(struct adapter *adapter)
{
    const struct settings *settings = adapter->shard.settings;

    adapter->shard.hca.time_scale = settings->time_scale;
    if ((settings->strict || *settings->pcap) && !tap_start(adapter))
        return -ENOMEM;
    if (*settings->pcap) {
        int capture = capture_open(settings->pcap);

        if (capture < 0)
            return capture;
        if ((adapter->tap->line.capture = descriptor_keep(capture)) < 0)
            return -errno;
        adapter->tap->capture_identity = descriptor_identity(adapter->tap->line.capture);
    }
    return faults_init(adapter);
}

void tap_destroy(struct adapter *adapter)
{
    if (!adapter->tap)
        return;
    descriptor_close(adapter->tap->line.capture);
    descriptor_close(adapter->tap->rule_file);
    free(adapter->tap);
}
