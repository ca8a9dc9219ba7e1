/* From a port's QP0 or QP1 to whoever takes the datagram. */
#include "adapter/cm/service.h"
#include "adapter/injection.h"
#include "adapter/management/management.h"
#include "base/clock.h"
#include "mad/directed.h"

#include <stdlib.h>

/* A datagram on its way. */
struct journey {
    struct shard *shard;
    struct subnet *subnet;
    struct wire_path path;
    struct wire_packet packet;
    struct wire_mad_header header;
    uint8_t mad[WIRE_MAD_SIZE];
    unsigned from, to, entry; /* as in struct agent_call */
};

struct execution {
    struct agent_call call;
    bool is_locked;
};

static const struct residence *residence_of(const struct shard *shard)
{
    return &shard->adapter->fabric.residence;
}

static void read_counters(const struct agent_call *call, const struct subnet_link *link,
                          struct port_counters *counters)
{
    struct port_counters totals[COUNTER_SLOTS] = {0};

    fabric_add_counters(residence_of(call->owner)->path, link->node, totals);
    *counters = totals[link->slot % COUNTER_SLOTS];
}

static bool is_alive(const struct agent_call *call, uint64_t life)
{
    const struct shard *shard = call->owner;

    return fabric_owner(shard->member.fabric, CLAIM_ROSTER, life, life) >= 0;
}

static struct execution begin(struct shard *shard, const struct wire_mad_header *request,
                              unsigned requester, unsigned end, unsigned entry)
{
    const struct residence *residence = residence_of(shard);
    bool is_administered = request->management_class == WIRE_SA_CLASS;
    struct execution execution = {.call = {.subnet = residence->subnet,
                                           .end = end,
                                           .entry = entry,
                                           .requester = requester,
                                           .life = shard->member.life,
                                           .now = clock_now(),
                                           .owner = shard,
                                           .read_counters = read_counters,
                                           .is_alive = is_alive},
                                  .is_locked = agent_may_write(request)};

    if (is_administered ? request->attribute == WIRE_SA_PORT
                        : end && request->attribute == WIRE_SMP_PORT)
        manager_marks_check(residence);
    if (execution.is_locked)
        residence_lock(residence);
    return execution;
}

static void finish(const struct execution *execution)
{
    if (execution->call.has_news)
        residence_announce(residence_of(execution->call.owner));
    else if (execution->is_locked)
        residence_unlock(residence_of(execution->call.owner));
}

static bool ask_port(struct execution *execution, uint8_t mad[WIRE_MAD_SIZE])
{
    bool has_answer = wire_class_is_subnet(wire_mad_header_decode(mad).management_class)
                          ? subnet_agent_answer(&execution->call, mad)
                          : performance_agent_answer(&execution->call, mad);

    finish(execution);
    return has_answer;
}

static bool is_for_port_agent(const struct wire_mad_header *header)
{
    return wire_class_is_subnet(header->management_class) ||
           header->management_class == WIRE_PERFORMANCE_CLASS;
}

bool management_ask_port(struct shard *shard, const struct port *port, uint8_t mad[WIRE_MAD_SIZE],
                         bool ignores_key)
{
    struct wire_mad_header header = wire_mad_header_decode(mad);

    if (!is_for_port_agent(&header) || wire_mad_is_response(&header))
        return false;

    struct execution execution = begin(shard, &header, port->switch_port, port->switch_port, 1);

    execution.call.ignores_key = ignores_key;
    return ask_port(&execution, mad);
}

static int lose(const struct journey *journey)
{
    journey->shard->hca.counters[journey->path.port].port_xmit_discards++;
    return 0;
}

static bool is_directed(const struct journey *journey)
{
    return journey->header.management_class == WIRE_DIRECTED_CLASS;
}

static enum port_state least_state(const struct journey *journey)
{
    return journey->packet.dest_qpn ? PORT_ACTIVE : PORT_INIT;
}

/* Fills in where it arrives. */
static bool travel(struct journey *journey)
{
    struct wire_path *path = &journey->path;

    if (!is_directed(journey)) {
        if (subnet_trace(journey->subnet, journey->from, path, least_state(journey), &journey->to))
            return false;
        journey->entry = journey->to ? 1 : journey->from;
        return true;
    }

    int to = directed_travel(journey->subnet, journey->from, path->remote_lid, journey->mad,
                             &journey->entry);

    if (to < 0)
        return false;
    journey->to = to;
    path->has_grh = false;
    path->local = subnet_gid(subnet_end(journey->subnet, journey->from), 0);
    path->remote = subnet_gid(subnet_end(journey->subnet, to), 0);
    path->local_lid = path->remote_lid = WIRE_PERMISSIVE_LID;
    return true;
}

static bool is_cut_off(const struct journey *journey)
{
    unsigned node = journey->to ? journey->subnet->links[journey->to].node : FABRIC_MAX_NODES;

    if (!faults_cut_off_node(journey->shard, node))
        return false;
    journey->shard->hca.counters[journey->path.port].injected_faults++;
    return true;
}

/* Without a member, the QP's number leads to one. */
static int pass_to(struct journey *journey, int member)
{
    struct shard *shard = journey->shard;
    struct shm_peer *peer = shard->injection ? shm_peer_of_member(&shard->shm, member) : NULL;
    struct iovec piece = {journey->mad, WIRE_MAD_SIZE};

    if (peer && faults_cut_off(shard->injection, &journey->path, &peer->base)) {
        shard->hca.counters[journey->path.port].injected_faults++;
        return 0;
    }
    journey->path.member = member + 1;

    int error =
        shard->shm.link.ops->send(&shard->shm.link, &journey->path, &journey->packet, &piece, 1);

    return !error || error == -EAGAIN ? error : lose(journey);
}

/* The violation is the receiver's to count. */
static void count_wrong_pkey(const struct journey *journey)
{
    const struct subnet_link *link = &journey->subnet->links[journey->to];
    struct port_counters *counters =
        journey->to ? member_map_counters(&journey->shard->member, link->node) : NULL;

    if (counters)
        counters[link->slot % COUNTER_SLOTS].pkey_violations++;
    else
        lose(journey);
    counters_unmap(counters);
}

/* The way back for a built-in agent. Returns false, and counts it, if that would not answer. */
static bool find_way_back(const struct journey *journey, struct mad_address *back)
{
    const struct subnet_port *target = subnet_end(journey->subnet, journey->to);
    int index = subnet_match_pkey(target, journey->packet.pkey);
    unsigned to;

    *back = (struct mad_address){wire_path_reverse(&journey->path), journey->packet.source_qpn};
    back->path.pkey = WIRE_DEFAULT_PKEY;
    if (journey->packet.dest_qpn && index < 0) {
        count_wrong_pkey(journey);
        return false;
    }
    if (journey->packet.dest_qpn)
        back->path.pkey = target->pkeys[index];
    if (is_directed(journey) ||
        (!subnet_trace(journey->subnet, journey->to, &back->path, least_state(journey), &to) &&
         to == journey->from))
        return true;
    return lose(journey);
}

static void ask_administrator(struct journey *journey, const struct mad_address *back)
{
    struct mad_exchange *exchange = &journey->shard->adapter->management->administrator;

    if (wire_rmpp_is_active(journey->mad) &&
        wire_rmpp_decode(journey->mad).type != WIRE_RMPP_DATA) {
        if (!mad_exchange_receive(exchange, back, journey->mad, clock_now()))
            lose(journey);
        return;
    }

    struct execution execution =
        begin(journey->shard, &journey->header, journey->from, 0, journey->entry);
    struct mad_message *answer = administrator_answer(&execution.call, journey->mad);

    finish(&execution);
    if (answer)
        answer->address = *back;
    if (!answer || mad_exchange_send(exchange, answer, execution.call.now))
        lose(journey);
}

static bool is_get_or_set(const struct journey *journey)
{
    return journey->header.method == WIRE_MAD_GET || journey->header.method == WIRE_MAD_SET;
}

/* An adapter's SMInfo is its manager's business, and so are the traps that it is sent. */
static bool has_port_agent(const struct journey *journey)
{
    const struct wire_mad_header *header = &journey->header;

    return is_for_port_agent(header) && header->method != WIRE_MAD_TRAP &&
           !(journey->to && wire_class_is_subnet(header->management_class) &&
             header->attribute == WIRE_SMP_MANAGER);
}

/* As in Linux's generate_unmatched_resp(), a Get or a Set that nobody takes is refused. */
static int answer_here(struct journey *journey)
{
    struct mad_address back;

    if (!find_way_back(journey, &back))
        return 0;
    if (!journey->to && journey->header.management_class == WIRE_SA_CLASS &&
        !journey->subnet->has_external_manager) {
        ask_administrator(journey, &back);
        return 0;
    }
    if (has_port_agent(journey)) {
        struct execution execution =
            begin(journey->shard, &journey->header, journey->from, journey->to, journey->entry);

        if (!ask_port(&execution, journey->mad))
            return 0; /* and PortInfo counts the wrong M_Key */
    } else if (is_get_or_set(journey)) {
        wire_mad_answer(journey->mad, WIRE_MAD_BAD_ATTRIBUTE);
    } else {
        return lose(journey);
    }
    if (is_directed(journey))
        directed_return(journey->mad);
    management_queue(journey->shard->adapter->management, &back, journey->mad);
    return 0;
}

/* If nobody listens, any process of the node will reject the request. */
static int connection_manager_for(const struct journey *journey)
{
    const struct subnet_link *link = &journey->subnet->links[journey->to];
    const struct node_table *table = residence_of(journey->shard)->table;
    struct wire_cm message;

    if (wire_cm_decode(&message, journey->mad, WIRE_MAD_SIZE) < 0)
        return -ENOENT;

    int member = cm_receiver_on_subnet(journey->shard, &message, link);

    for (int other = 0; member < 0 && other < FABRIC_MAX_MEMBERS; other++)
        if (table->wants_news[other] && nodes_of_member(table, other) == link->node &&
            shm_peer_of_member(&journey->shard->shm, other) &&
            !shm_is_card(&journey->shard->shm, other))
            member = other;
    return member;
}

static int taker_of(const struct journey *journey)
{
    const struct wire_mad_header *header = &journey->header;

    if (header->management_class == WIRE_CM_CLASS && header->method == WIRE_MAD_SEND)
        return connection_manager_for(journey);
    return request_taker(journey->shard,
                         (struct request_kind){journey->to, header->management_class,
                                               header->class_version, header->method,
                                               wire_mad_vendor(journey->mad)});
}

static int dispatch(struct journey *journey)
{
    int card = journey->to ? journey->subnet->links[journey->to].card - 1 : -1;

    if (journey->packet.dest_qpn > WIRE_GSI_QPN)
        return journey->to ? pass_to(journey, card) : lose(journey);
    if (journey->path.member)
        return pass_to(journey, journey->path.member - 1);
    if (journey->header.method == WIRE_MAD_TRAP_REPRESS &&
        !(journey->header.transaction >> TRANSACTION_AGENT_SHIFT))
        return 0; /* it is for one of our own traps */
    if (wire_mad_is_response(&journey->header)) {
        int member =
            card >= 0 ? card : (int)(journey->header.transaction >> TRANSACTION_MEMBER_SHIFT) - 1;

        return journey->to && member >= 0 ? pass_to(journey, member) : lose(journey);
    }

    int member = !journey->to || has_port_agent(journey) ? -ENOENT
                 : card >= 0                             ? card
                                                         : taker_of(journey);

    return member >= 0 ? pass_to(journey, member) : answer_here(journey);
}

/* The tests are those of Linux's validate_mad(), and of any UD QP. */
static bool is_well_formed(const struct journey *journey)
{
    const struct wire_packet *packet = &journey->packet;
    bool is_subnet = wire_class_is_subnet(journey->header.management_class);

    return journey->header.base_version == WIRE_MAD_BASE_VERSION &&
           packet->opcode == (WIRE_UD | WIRE_SEND_ONLY) && is_subnet == !packet->dest_qpn &&
           is_subnet == !packet->source_qpn &&
           (packet->dest_qpn != WIRE_GSI_QPN || packet->qkey == WIRE_GSI_QKEY);
}

int management_send(struct shard *shard, const struct wire_path *path,
                    const struct wire_packet *packet, const struct iovec *pieces, unsigned count)
{
    struct journey journey = {.shard = shard,
                              .subnet = residence_of(shard)->subnet,
                              .path = *path,
                              .packet = *packet,
                              .from = shard->adapter->config.ports[path->port]->switch_port};
    size_t size = 0;

    if (packet->length != WIRE_MAD_SIZE || !journey.from)
        return lose(&journey);
    for (unsigned i = 0; i < count; size += pieces[i++].iov_len)
        memcpy(journey.mad + size, pieces[i].iov_base, pieces[i].iov_len);
    journey.header = wire_mad_header_decode(journey.mad);
    if (!is_well_formed(&journey) || !travel(&journey))
        return lose(&journey);
    return is_cut_off(&journey) ? 0 : dispatch(&journey);
}
