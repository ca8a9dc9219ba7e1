#include "mad/gsi.h"

#include <stdlib.h>

/* Retrying does not go on for long, since a link gives up on a ring that does not drain. */
#define RETRY_INTERVAL (200 * MICROSECOND)
#define MAX_WAITING    65536

enum { MAD_CLASS_AT = 1, BUFFER_KEY = 1 };

struct letter {
    struct list node;
    struct wire_path path;
    uint32_t qpn;
    size_t size;
    uint8_t bytes[];
};

struct tray {
    struct list node, letters;
    unsigned member;
};

static struct gsi *gsi_of(const struct hca_qp *qp)
{
    return container_of(qp->face, struct gsi, face);
}

static const struct hca_send *send_at(struct hca_qp *qp, uint32_t index)
{
    (void)index; /* a datagram completes before the engine asks for the next */
    return gsi_of(qp)->offer;
}

static const struct hca_receive *claim_receive(struct hca_qp *qp, uint32_t srq_number)
{
    (void)srq_number;
    return &gsi_of(qp)->receive;
}

static const struct hca_receive *receive_at(struct hca_qp *qp, uint32_t srq_number, uint32_t index)
{
    (void)index;
    return claim_receive(qp, srq_number);
}

static void complete(struct hca_qp *qp, const struct hca_completion *completion)
{
    if (!hca_is_receive(completion))
        gsi_of(qp)->offer = NULL;
    else if (!(completion->flags & HCA_WITH_IMMEDIATE))
        gsi_of(qp)->received = completion->length;
}

void gsi_init(struct gsi *gsi, struct hca *hca, struct port *const *ports)
{
    static const struct hca_memory plain[HCA_MEMORY_KINDS];

    gsi->hca = hca;
    gsi->ports = ports;
    list_init(&gsi->agents);
    list_init(&gsi->trays);
    /* It needs no `event`: nothing that arrives can make QP1 fail. */
    gsi->face = (struct hca_face){.send_at = send_at,
                                  .claim_receive = claim_receive,
                                  .receive_at = receive_at,
                                  .complete = complete};
    gsi->key = (struct hca_key){.valid = true,
                                .kind = HCA_KEY_REGION,
                                .access = HCA_LOCAL_WRITE,
                                .key = BUFFER_KEY,
                                .length = sizeof(gsi->buffer),
                                .base = (uintptr_t)gsi->buffer};
    gsi->keys = (struct hca_key_table){.entries = &gsi->key, .count = 1, .kinds = plain};
    gsi->sge = (struct hca_sge){.length = sizeof(gsi->buffer), .key = BUFFER_KEY};
    gsi->receive = (struct hca_receive){.sge_count = 1, .sges = &gsi->sge};
}

int gsi_open_port(struct gsi *gsi, unsigned port, uint32_t qpn, struct hca_qp *qp)
{
    struct hca_qp_attributes attributes = {
        .port = port, .pkey = WIRE_DEFAULT_PKEY, .qkey = qpn ? WIRE_GSI_QKEY : 0};
    struct hca_qp_config config = {.shared = &gsi->states[qpn][port],
                                   .type = HCA_UD,
                                   .qpn = qpn,
                                   .port_mtu = WIRE_MAX_MTU,
                                   .port = port};
    int error = hca_qp_init(gsi->hca, qp, &config);

    if (error)
        return error;
    qp->face = &gsi->face;
    qp->keys = &gsi->keys;
    qp->has_explained_drop = true; /* a stranger's mistake is not worth a line in the log */
    for (enum hca_qp_state to = HCA_INIT; !error && to <= HCA_RTS; to++) {
        uint32_t required, optional;

        hca_qp_transition(HCA_UD, to - 1, to, &required, &optional);
        error = hca_qp_modify(qp, to, &attributes, required);
    }
    qp->counters = &gsi->counters;
    gsi->qps[qpn][port] = qp;
    hca_qp_doorbell(qp);
    return error;
}

void gsi_add_agent(struct gsi *gsi, struct mad_agent *agent)
{
    list_append(&gsi->agents, &agent->node);
}

/* QP1 is in every partition that its port is in. QP0 checks no key. */
static bool admit(struct gsi *gsi, const struct wire_packet *packet, struct wire_path *path)
{
    const struct port *port = gsi->ports[path->port];
    struct hca_qp_attributes *attributes = &gsi->states[packet->dest_qpn][path->port].attributes;
    struct wire_packet checked = *packet;

    if (packet->dest_qpn) {
        int index = port_match_pkey(port, packet->pkey);

        if (index < 0)
            return false;
        attributes->pkey = port_record(port)->pkeys[index];
    } else {
        checked.pkey = attributes->pkey = WIRE_DEFAULT_PKEY;
        checked.qkey = attributes->qkey;
    }
    if (port->subnet)
        path->pkey = attributes->pkey;
    gsi->received = 0;
    /* QP0 must outlast a packet that is too long, as QP1 does. */
    if (packet->dest_qpn || packet->length == WIRE_MAD_SIZE)
        hca_receive(gsi->qps[packet->dest_qpn][path->port], &checked, path, NULL);
    return true;
}

void gsi_receive(struct gsi *gsi, const struct wire_packet *packet, const struct wire_path *arrival)
{
    struct wire_path copy = *arrival, *path = &copy;
    struct port_counters *counters = &gsi->hca->counters[path->port];
    uint8_t bytes[GSI_MAX_DATAGRAM];

    if (!admit(gsi, packet, path)) {
        counters->pkey_violations++;
        return;
    }
    if (!gsi->received) {
        counters->port_rcv_errors++;
        return;
    }

    /* A copy, since an agent may cause the next datagram to be received. */
    size_t size = gsi->received - WIRE_GRH_SIZE;

    memcpy(bytes, gsi->buffer + WIRE_GRH_SIZE, size);
    if (gsi->users && size == WIRE_MAD_SIZE &&
        gsi->users->take(gsi->users, bytes, path, packet->source_qpn))
        return;
    list_for_each (node, &gsi->agents) {
        struct mad_agent *agent = container_of(node, struct mad_agent, node);

        if (packet->dest_qpn && size > MAD_CLASS_AT &&
            bytes[MAD_CLASS_AT] == agent->management_class) {
            counters->cm_received_messages += agent->management_class == WIRE_CM_CLASS;
            agent->receive(agent, bytes, size, path);
            return;
        }
    }
    counters->port_rcv_errors++;
}

/* A request that the link refuses has not started, so it can be taken back. */
static bool send_now(struct gsi *gsi, const struct wire_path *path, uint32_t qpn,
                     const uint8_t *bytes, size_t size)
{
    unsigned from = MIN(qpn, WIRE_GSI_QPN);
    struct hca_send send = {
        .operation = HCA_SEND,
        .flags = HCA_SIGNALED,
        .length = size,
        .inline_data = bytes,
        .datagram = {path, qpn, qpn ? WIRE_GSI_QKEY : 0},
    };

    gsi->states[from][path->port].attributes.pkey = wire_path_pkey(path);
    gsi->offer = &send;
    hca_qp_doorbell(gsi->qps[from][path->port]);

    bool is_sent = !gsi->offer;

    gsi->offer = NULL;
    return is_sent;
}

static struct tray *tray_at(struct list *node)
{
    return container_of(node, struct tray, node);
}

static struct tray *tray_of(struct gsi *gsi, unsigned member)
{
    list_for_each (node, &gsi->trays)
        if (tray_at(node)->member == member)
            return tray_at(node);
    return NULL;
}

static void free_letter(struct gsi *gsi, struct list *node)
{
    list_remove(node);
    free(container_of(node, struct letter, node));
    gsi->waiting--;
}

static void free_tray(struct gsi *gsi, struct tray *tray)
{
    list_for_each (node, &tray->letters)
        free_letter(gsi, node);
    list_remove(&tray->node);
    free(tray);
}

bool gsi_send(struct gsi *gsi, const struct wire_path *path, const uint8_t *bytes, size_t size)
{
    return gsi_send_to(gsi, path, WIRE_GSI_QPN, bytes, size);
}

bool gsi_send_to(struct gsi *gsi, const struct wire_path *path, uint32_t qpn, const uint8_t *bytes,
                 size_t size)
{
    struct tray *tray = tray_of(gsi, path->member);

    if (!tray && send_now(gsi, path, qpn, bytes, size))
        return true;

    struct letter *letter = gsi->waiting < MAX_WAITING ? malloc(sizeof(*letter) + size) : NULL;

    if (letter && !tray && (tray = malloc(sizeof(*tray)))) {
        tray->member = path->member;
        list_init(&tray->letters);
        list_append(&gsi->trays, &tray->node);
    }
    if (!letter || !tray) {
        free(letter);
        gsi->hca->counters[path->port].port_xmit_discards++;
        return false;
    }
    letter->path = *path;
    letter->qpn = qpn;
    letter->size = size;
    memcpy(letter->bytes, bytes, size);
    list_append(&tray->letters, &letter->node);
    gsi->waiting++;
    return false;
}

/* Returns whether all has gone. */
static bool send_waiting(struct gsi *gsi, struct tray *tray)
{
    list_for_each (node, &tray->letters) {
        const struct letter *letter = container_of(node, struct letter, node);

        if (!send_now(gsi, &letter->path, letter->qpn, letter->bytes, letter->size))
            return false;
        free_letter(gsi, node);
    }
    return true;
}

uint64_t gsi_advance(struct gsi *gsi, uint64_t now)
{
    list_for_each (node, &gsi->trays)
        if (send_waiting(gsi, tray_at(node)))
            free_tray(gsi, tray_at(node));
    return list_is_empty(&gsi->trays) ? TIME_NEVER : now + RETRY_INTERVAL;
}

void gsi_forget(struct gsi *gsi, unsigned member)
{
    struct tray *tray = tray_of(gsi, member);

    if (tray)
        free_tray(gsi, tray);
}
