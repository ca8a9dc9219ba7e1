/* What the built-in agents send: their answers, and their traps to a manager on one of our ports.
 */
#include "adapter/injection.h"
#include "adapter/management/management.h"
#include "base/clock.h"
#include "debug/capture.h"

#include <stdlib.h>

#define RETRY_INTERVAL (200 * MICROSECOND)
#define MAX_ANSWERS    65536

static struct management *management_of(struct shard_service *service)
{
    return container_of(service, struct management, service);
}

/* The deadline may be asked for during a turn of the services, which forgets a plain change. */
void management_queue(struct management *management, const struct mad_address *to,
                      const uint8_t mad[WIRE_MAD_SIZE])
{
    struct shard *shard = management->shard;
    struct mad_message *answer =
        management->answer_count < MAX_ANSWERS ? mad_message_create(WIRE_MAD_SIZE) : NULL;

    if (!answer) {
        shard->hca.counters[to->path.port].out_of_buffer++;
        return;
    }
    answer->address = *to;
    answer->address.path.member = shard->member.number + 1;
    memcpy(answer->bytes, mad, WIRE_MAD_SIZE);
    list_append(&management->answers, &answer->node);
    management->answer_count++;
    link_retry_at(&shard->owner, clock_now());
    shard_deadline_changed(shard);
}

static int send_answer(struct shard *shard, struct mad_message *answer)
{
    const struct mad_address *to = &answer->address;
    struct iovec piece = {answer->bytes, WIRE_MAD_SIZE};
    struct wire_packet packet = {
        .opcode = WIRE_UD | WIRE_SEND_ONLY,
        .pkey = to->path.pkey,
        .dest_qpn = to->qpn,
        .source_qpn = to->qpn ? WIRE_GSI_QPN : 0,
        .qkey = to->qpn ? WIRE_GSI_QKEY : 0,
        .length = WIRE_MAD_SIZE,
    };
    int error = shard->shm.link.ops->send(&shard->shm.link, &to->path, &packet, &piece, 1);

    if (!error && shard->injection && shard->injection->injector.capture >= 0)
        capture_packet(shard->injection->injector.capture, &to->path, &packet, &piece, 1, false);
    return error;
}

static uint64_t advance(struct shard_service *service, uint64_t now)
{
    struct management *management = management_of(service);
    uint64_t next = mad_exchange_advance(&management->administrator, now);

    list_for_each (node, &management->answers) {
        struct mad_message *answer = container_of(node, struct mad_message, node);
        int error = send_answer(management->shard, answer);

        if (error == -EAGAIN)
            return MIN(next, now + RETRY_INTERVAL);
        management->shard->hca.counters[answer->address.path.port].out_of_buffer += !!error;
        list_remove(node);
        free(answer);
        management->answer_count--;
    }
    return next;
}

static void transmit(struct mad_exchange *exchange, const struct mad_address *to,
                     const uint8_t mad[WIRE_MAD_SIZE])
{
    management_queue(container_of(exchange, struct management, administrator), to, mad);
}

/* The administrator takes no long requests, and has nobody to tell of a timeout. */
static void ignore(struct mad_exchange *exchange, struct mad_message *message)
{
    (void)exchange;
    free(message);
}

/* Returns false if the end's traps do not lead to this port. None is lost, so none is repeated. */
static bool send_trap(struct management *management, const struct port *port, unsigned end,
                      enum wire_trap trap)
{
    const struct subnet_port *issuer = subnet_end(port->subnet, end);
    struct mad_address to = {.path = {.protocol = WIRE_INFINIBAND,
                                      .local_lid = issuer->lid,
                                      .remote_lid = issuer->manager_lid,
                                      .pkey = WIRE_DEFAULT_PKEY,
                                      .port = port->index}};
    struct wire_mad_header header = {.base_version = WIRE_MAD_BASE_VERSION,
                                     .management_class = WIRE_SUBNET_CLASS,
                                     .class_version = WIRE_SMP_VERSION,
                                     .method = WIRE_MAD_TRAP,
                                     .transaction = management->trap_count + 1,
                                     .attribute = WIRE_SMP_NOTICE};
    uint8_t mad[WIRE_MAD_SIZE] = {0};
    unsigned target;

    if (!issuer->lid || subnet_trace(port->subnet, end, &to.path, PORT_INIT, &target) ||
        target != port->switch_port)
        return false;
    management->trap_count++;
    wire_mad_header_encode(&header, mad);
    wire_notice_encode(trap, end ? WIRE_NODE_ADAPTER : WIRE_NODE_SWITCH, issuer->lid,
                       issuer->capabilities, mad + WIRE_SMP_DATA_AT);
    management_queue(management, &to, mad);
    return true;
}

static bool takes_traps(struct shard *shard, const struct port *port)
{
    struct request_kind traps = {port->switch_port, WIRE_SUBNET_CLASS, WIRE_SMP_VERSION,
                                 WIRE_MAD_TRAP, 0};

    return port->subnet && (port_record(port)->capabilities & PORT_IS_MANAGER) &&
           (shard->adapter->config.is_card || request_taker(shard, traps) == shard->member.number);
}

static uint32_t capability_stamp(const struct subnet *subnet, unsigned end)
{
    return subnet_end(subnet, end)->capabilities ^ subnet_end(subnet, end)->capability_changes << 2;
}

/* After a trap of the switch, its next waits until the manager has cleared PortStateChange. */
static void send_traps(struct management *management, const struct port *port)
{
    const struct subnet *subnet = port->subnet;
    struct link_news now = {subnet->link_changes, subnet->state_change_clears + 1};
    struct link_news *trapped = &management->trapped_links[port->index];

    if (trapped->changes != now.changes && trapped->clears != now.clears &&
        send_trap(management, port, 0, WIRE_TRAP_LINK_STATE))
        *trapped = now;
    for (unsigned end = 1; end <= SUBNET_PORTS; end++)
        if (end != port->switch_port &&
            management->trapped_capabilities[end] != capability_stamp(subnet, end))
            send_trap(management, port, end, WIRE_TRAP_CAPABILITIES);
}

static void note_capabilities(struct management *management, const struct subnet *subnet)
{
    for (unsigned end = 1; end <= SUBNET_PORTS; end++)
        management->trapped_capabilities[end] = capability_stamp(subnet, end);
}

static void subnet_changed(struct shard_service *service)
{
    struct management *management = management_of(service);
    const struct adapter *adapter = management->shard->adapter;

    if (!adapter->fabric.residence.subnet->has_external_manager)
        return;
    for (unsigned index = 0; index < adapter->config.port_count; index++)
        if (takes_traps(management->shard, adapter->config.ports[index]))
            send_traps(management, adapter->config.ports[index]);
    note_capabilities(management, adapter->fabric.residence.subnet);
}

static int open_subnet_qps(struct management *management)
{
    struct shard *shard = management->shard;
    int error = 0;

    for (unsigned port = 0; !error && port < shard->adapter->config.port_count; port++) {
        struct shard_qp *qp = &management->subnet_qps[port];

        route_prepare_qp(shard, qp, HCA_UD);
        qp->flow.send = route_management_datagram;
        error = gsi_open_port(&shard->adapter->gsi, port, 0, &qp->hca);
    }
    return error;
}

int management_start(struct shard *shard)
{
    struct adapter *adapter = shard->adapter;
    struct management *management;

    if (!adapter->fabric.residence.subnet)
        return 0;
    if (!(management = adapter->management = calloc(1, sizeof(*management))))
        return -ENOMEM;
    management->shard = shard;
    management->service =
        (struct shard_service){.advance = advance, .subnet_changed = subnet_changed};
    management->administrator =
        (struct mad_exchange){.transmit = transmit, .deliver = ignore, .does_rmpp = true};
    mad_exchange_init(&management->administrator);
    list_init(&management->answers);
    note_capabilities(management, adapter->fabric.residence.subnet);
    for (unsigned index = 0; index < MAX_DEVICES; index++)
        management->trapped_links[index].changes = adapter->fabric.residence.subnet->link_changes;
    shard_add_service(shard, &management->service);

    /* Others must be able to tell that we live, since our joins of groups lapse with us. */
    return member_claim(&shard->member, CLAIM_ROSTER, shard->member.life)
               ?: adapter->config.is_card ? 0
                                          : open_subnet_qps(management);
}

void management_stop(struct shard *shard)
{
    struct management *management = shard->adapter->management;

    if (!management || management->shard != shard)
        return;
    mad_exchange_end(&management->administrator);
    for (struct list *node; (node = list_pop(&management->answers));)
        free(container_of(node, struct mad_message, node));
    free(management);
    shard->adapter->management = NULL;
}
