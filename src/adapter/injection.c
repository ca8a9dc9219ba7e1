#include "adapter/injection.h"

#include "base/clock.h"
#include "base/descriptor.h"
#include "debug/capture.h"
#include "hca/sequence.h"

#include <stdlib.h>
#include <unistd.h>

static uint16_t generation_of(const struct hca_qp *qp)
{
    return sequence_generation(sequence_load(qp->shared));
}

static int emit(struct injector *injector, const struct outbound *outbound)
{
    (void)injector;
    /* A packet that was held is lost with its QP's connection. */
    if (generation_of(outbound->sender) != outbound->generation)
        return 0;
    return route_engine_link.transmit(outbound->sender, outbound->path, outbound->packet,
                                      outbound->pieces, outbound->piece_count);
}

/* A datagram to a group is for us too. Its other receivers decide for themselves. */
static const struct link_peer *destination_of(struct shard_qp *qp, const struct wire_path *path,
                                              const struct wire_packet *packet)
{
    struct shard *shard = shard_of_qp(qp);
    struct shm_peer *peer = NULL;

    if (qp->hca.type != HCA_UD || shard->adapter->config.is_card)
        return qp->flow.peer;

    /* Of a datagram to the subnet's agents, management_send() asks about the partitions. */
    bool is_for_agent =
        qp->hca.shared->qpn <= WIRE_GSI_QPN && path->protocol == WIRE_INFINIBAND && !path->member;

    if (!is_for_agent && qp->hca.shared->qpn == WIRE_GSI_QPN)
        peer = shm_peer_of_member(&shard->shm, path->member - 1);
    else if (is_for_agent || wire_path_is_to_group(path))
        peer = shm_peer_of_member(&shard->shm, shard->member.number);
    else if (route_card_on(shard, path) >= 0)
        peer = shm_peer_of_member(&shard->shm, route_card_on(shard, path));
    else if (device_with_gid(&path->remote) || !route_is_by_network(shard, path))
        peer = shm_peer_of_number(&shard->shm, packet->dest_qpn);
    return peer ? &peer->base : NULL;
}

/* Whether nothing can happen to a packet here, as with --strict alone. */
static bool is_idle(const struct injection *injection, const struct wire_path *path)
{
    return !injection->injector.rules.count && !injection->injector.held_count &&
           injection->capture < 0 &&
           !injection->shard->adapter->config.ports[path->port]->is_disabled;
}

static int transmit(struct hca_qp *engine_qp, const struct wire_path *path,
                    const struct wire_packet *packet, const struct iovec *pieces, unsigned count)
{
    struct shard_qp *qp = container_of(engine_qp, struct shard_qp, hca);
    struct shard *shard = shard_of_qp(qp);
    struct injection *injection = shard->injection;
    struct outbound outbound = {engine_qp, generation_of(engine_qp),        path, packet, pieces,
                                count,     &shard->hca.counters[path->port]};

    if (qp->is_proxy)
        return emit(&injection->injector, &outbound);

    const struct adapter_config *config = &shard->adapter->config;
    int verdict = config->face->departing ? config->face->departing(qp, packet) : 0;

    if (verdict)
        return verdict == -EAGAIN ? verdict : 0;
    if (is_idle(injection, path))
        return route_engine_link.transmit(engine_qp, path, packet, pieces, count);

    /* A card's QPs have no flows, so only the address tells that a packet stays in the card. */
    bool stays_here =
        config->is_card && port_find_gid(config->ports[0], &path->remote, path->protocol) >= 0;
    struct link_peer self = {.member = shard->member.number, .process = stays_here ? getpid() : 0};

    if (faults_cut_off(injection, path, stays_here ? &self : destination_of(qp, path, packet))) {
        outbound.counters->injected_faults++;
        return 0;
    }

    int error = injector_send(&injection->injector, &outbound, clock_now());

    if (injection->injector.resume_at)
        link_retry_at(&shard->owner, injection->injector.resume_at);
    if (injection->injector.held_count)
        shard_deadline_changed(injection->shard);
    return error;
}

/* A sender that writes to the same file has recorded it already. One at our address is taken to. */
static bool is_recorded(const struct link_peer *peer, const struct wire_path *path)
{
    if (!peer || peer->member < 0)
        return device_with_gid(&path->remote);
    return shm_shares_capture(shm_peer_of(peer));
}

bool injection_admits(struct injection *injection, const struct link_peer *peer,
                      const struct wire_path *given, const struct wire_packet *packet)
{
    struct shard *shard = numbers_shard_of(injection->shard, packet->dest_qpn) ?: injection->shard;
    const struct shard_qp *qp = given ? NULL : shard_qp_find(shard, packet->dest_qpn);

    if (!given && (!qp || is_idle(injection, &qp->hca.shared->attributes.path)))
        return true;

    struct wire_path path = given ? *given : qp->hca.shared->attributes.path;
    const struct device *device =
        shard->adapter->config.is_card ? NULL : device_with_gid(&path.local);

    path.port = device ? device->port.index : 0;
    if (path.protocol == WIRE_INFINIBAND)
        adapter_port_taking(shard->adapter, &path);
    if (device && route_is_by_network(shard, &path) && route_card_at(shard, &path.remote) < 0)
        peer = NULL; /* it only passed the packet on */
    if (faults_cut_off(injection, &path, peer)) {
        shard->hca.counters[path.port].injected_faults++;
        return false;
    }
    if (injection->injector.capture >= 0 && path.protocol && !is_recorded(peer, &path)) {
        struct iovec payload = {(void *)packet->payload, packet->length};

        path = wire_path_reverse(&path);
        capture_packet(injection->capture, &path, packet, &payload, packet->length > 0, false);
    }
    return true;
}

void injection_capture_frame(struct shard *shard, const uint8_t *frame, size_t size)
{
    if (unlikely(shard->injection) && shard->injection->capture >= 0)
        capture_frame(shard->injection->capture, frame, size);
}

static uint64_t advance(struct shard_service *service, uint64_t now)
{
    return injector_advance(&container_of(service, struct injection, service)->injector, now);
}

/* What is held is on the wire already, and the end of its sender does not call it back. */
static void exiting(struct shard_service *service)
{
    advance(service, TIME_NEVER - SECOND);
}

struct injection *injection_start(struct shard *shard)
{
    struct injection *injection = shard->injection;

    if (injection || !(injection = shard->injection = malloc(sizeof(*injection))))
        return injection;
    *injection = (struct injection){
        .shard = shard,
        .injector = {.rules.seed = shard->adapter->config.settings->seed,
                     .capture = -1,
                     .emit = emit},
        .link = route_engine_link,
        .service = {.advance = advance, .exiting = exiting},
        .capture = -1,
        .rule_file = -1,
    };
    list_init(&injection->injector.held);
    injection->link.transmit = transmit;
    injection->link.is_usual = false;
    shard_add_service(shard, &injection->service);
    if (shard->adapter->shard_count > 1)
        adapter_unite(shard->adapter);
    shards_held_for_each (held, shard) {
        held->injection = injection;
        held->hca.link = &injection->link;
        shm_need_single_packets(&held->shm, 0);
    }
    return injection;
}

int injection_init(struct shard *shard)
{
    const struct settings *settings = shard->adapter->config.settings;

    if ((settings->strict || shard->adapter->config.face->arriving || *settings->pcap) &&
        !injection_start(shard))
        return -ENOMEM;
    if (*settings->pcap) {
        struct injection *injection = shard->injection;
        int capture = capture_open(settings->pcap, settings->link_layer);

        if (capture < 0)
            return capture;
        if ((injection->capture = descriptor_keep(capture)) < 0)
            return -errno;
        if (!shard->adapter->config.is_card)
            injection->injector.capture = injection->capture;
        shm_need_single_packets(&shard->shm, descriptor_identity(injection->capture));
    }
    return faults_init(shard);
}

void injection_destroy(struct shard *shard)
{
    if (!shard->injection || shard->index)
        return;
    descriptor_close(shard->injection->capture);
    descriptor_close(shard->injection->rule_file);
    free(shard->injection);
    shard->injection = NULL;
}
