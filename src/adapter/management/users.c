#include "adapter/management/users.h"

#include "base/clock.h"
#include "mad/directed.h"

#include <stdlib.h>

#define MAX_QUEUED 200000 /* as in Linux */

struct user_agent {
    struct mad_exchange exchange;
    struct mad_file *file;
    struct list node;
    struct agent_terms terms;
    uint8_t id;
    uint16_t serial;         /* in its transaction ids; the built-in agents have 0 */
    int places[MAD_METHODS]; /* of its claims, from 1; or 0 */
};

static struct {
    struct shard *shard;
    struct shard_service service;
    struct gsi_users users;
    uint16_t last_serial;
} self;

static struct list files = {&files, &files}, agents = {&agents, &agents};

static struct user_agent *agent_at(struct list *node)
{
    return container_of(node, struct user_agent, node);
}

static struct port_counters *counters_of(const struct mad_file *file)
{
    return &self.shard->hca.counters[file->port->index];
}

static struct request_kind kind_of(const struct user_agent *agent, unsigned method)
{
    const struct agent_terms *terms = &agent->terms;

    return (struct request_kind){
        agent->file->port->switch_port, terms->management_class, terms->class_version, method,
        wire_class_has_vendor(terms->management_class) ? terms->vendor : 0};
}

/* Claims all that it can, and returns the first error. */
static int claim_methods(struct user_agent *agent)
{
    int error = 0;

    for (unsigned method = 0; method < MAD_METHODS; method++) {
        if (!(agent->terms.methods[method / 64] >> method % 64 & 1))
            continue;

        int place = request_claim(self.shard, kind_of(agent, method));

        agent->places[method] = MAX(place + 1, 0);
        error = error ?: MIN(place, 0);
    }
    return error;
}

static void destroy_agent(struct user_agent *agent)
{
    for (unsigned method = 0; method < MAD_METHODS; method++)
        if (agent->places[method])
            request_release(self.shard, kind_of(agent, method), agent->places[method] - 1);
    mad_exchange_end(&agent->exchange);
    agent->file->agents[agent->id] = NULL;
    list_remove(&agent->node);
    free(agent);
}

static void transmit(struct mad_exchange *exchange, const struct mad_address *to,
                     const uint8_t mad[WIRE_MAD_SIZE])
{
    const struct user_agent *agent = container_of(exchange, struct user_agent, exchange);
    struct wire_path path = to->path;

    /* The LID may have changed since the first try. */
    path.local_lid = path.remote_lid == WIRE_PERMISSIVE_LID
                         ? WIRE_PERMISSIVE_LID
                         : port_source_lid(agent->file->port, path.path_bits);
    path.member = 0;
    if (!agent->terms.qpn != !to->qpn)
        counters_of(agent->file)->port_xmit_discards++;
    else if (!gsi_send_to(&self.shard->adapter->gsi, &path, to->qpn, mad, WIRE_MAD_SIZE))
        shard_deadline_changed(self.shard);
}

static void deliver(struct mad_exchange *exchange, struct mad_message *message)
{
    const struct user_agent *agent = container_of(exchange, struct user_agent, exchange);
    struct mad_file *file = agent->file;

    if (file->queued >= MAX_QUEUED) {
        counters_of(file)->out_of_buffer++;
        free(message);
        return;
    }
    message->agent = agent->id;
    file->queued++;
    event_queue_post(&file->queue, &message->node);
}

static struct user_agent *agent_with_serial(uint16_t serial)
{
    list_for_each (node, &agents)
        if (agent_at(node)->serial == serial)
            return agent_at(node);
    return NULL;
}

static struct user_agent *agent_for_request(const uint8_t *mad, unsigned port)
{
    struct wire_mad_header header = wire_mad_header_decode(mad);

    list_for_each (node, &agents) {
        struct user_agent *agent = agent_at(node);
        struct request_kind kind = kind_of(agent, header.method);

        if (agent->file->port->index == port && agent->places[header.method % MAD_METHODS] &&
            kind.management_class == header.management_class &&
            kind.class_version == header.class_version && kind.vendor == wire_mad_vendor(mad))
            return agent;
    }
    return NULL;
}

static bool take(struct gsi_users *users, const uint8_t mad[WIRE_MAD_SIZE],
                 const struct wire_path *path, uint32_t source_qpn)
{
    struct wire_mad_header header = wire_mad_header_decode(mad);
    bool is_response = wire_mad_is_response(&header);
    uint16_t serial = header.transaction >> TRANSACTION_AGENT_SHIFT;
    struct user_agent *agent =
        is_response ? agent_with_serial(serial) : agent_for_request(mad, path->port);
    uint8_t copy[WIRE_MAD_SIZE];

    (void)users;
    if (is_response ? !serial : !agent)
        return false;
    memcpy(copy, mad, sizeof(copy));
    if (header.management_class == WIRE_DIRECTED_CLASS)
        directed_arrive(copy);
    if (!agent || agent->file->port->index != path->port || agent->file->queue.own_fd < 0 ||
        !mad_exchange_receive(&agent->exchange, &(struct mad_address){*path, source_qpn}, copy,
                              clock_now()))
        self.shard->hca.counters[path->port].no_receiver++;
    return true;
}

static uint64_t advance(struct shard_service *service, uint64_t now)
{
    uint64_t deadline = TIME_NEVER;

    (void)service;
    list_for_each (node, &agents) {
        uint64_t next = mad_exchange_advance(&agent_at(node)->exchange, now);

        deadline = MIN(deadline, next);
    }
    return deadline;
}

static void free_messages(struct mad_file *file)
{
    for (struct list *node; (node = list_pop(&file->queue.events));)
        free(container_of(node, struct mad_message, node));
    file->queued = 0;
}

static void leave_to_parent(void)
{
    list_for_each (node, &agents) {
        mad_exchange_end(&agent_at(node)->exchange);
        memset(agent_at(node)->places, 0, sizeof(agent_at(node)->places));
    }
    list_for_each (node, &files) {
        struct mad_file *file = container_of(node, struct mad_file, node);

        free_messages(file);
        event_queue_disown(&file->queue);
    }
}

void mad_users_attach(struct shard *shard)
{
    if (self.shard == shard)
        return;
    leave_to_parent();
    self.shard = shard;
    self.service = (struct shard_service){.advance = advance};
    self.users.take = take;
    shard_add_service(shard, &self.service);
    shard->adapter->gsi.users = &self.users;
}

int mad_file_init(struct mad_file *file, const struct port *port, int flags)
{
    *file = (struct mad_file){.port = port};

    int error = event_queue_open(&file->queue, EVENT_QUEUE_DEVICE, flags);

    if (!error)
        list_append(&files, &file->node);
    return error;
}

void mad_file_destroy(struct mad_file *file)
{
    for (unsigned id = 0; id < MAD_FILE_AGENTS; id++)
        mad_file_unregister(file, id);
    free_messages(file);
    list_remove(&file->node);
}

void mad_file_resume(struct mad_file *file)
{
    for (unsigned id = 0; id < MAD_FILE_AGENTS; id++)
        if (file->agents[id])
            claim_methods(file->agents[id]);
}

/* Returns 0 if all are in use. */
static uint16_t pick_serial(void)
{
    for (unsigned tries = 0; tries <= UINT16_MAX; tries++)
        if (++self.last_serial && !agent_with_serial(self.last_serial))
            return self.last_serial;
    return 0;
}

int mad_file_register(struct mad_file *file, const struct agent_terms *terms)
{
    uint16_t serial = pick_serial();
    unsigned id = 0;

    /* The connection manager has these. */
    if (terms->management_class == WIRE_CM_CLASS && (terms->methods[0] >> WIRE_MAD_SEND & 1))
        return -EINVAL;
    while (id < MAD_FILE_AGENTS && file->agents[id])
        id++;

    struct user_agent *agent = serial && id < MAD_FILE_AGENTS ? malloc(sizeof(*agent)) : NULL;

    if (!agent)
        return -ENOMEM;
    *agent = (struct user_agent){
        .exchange = {.transmit = transmit, .deliver = deliver, .does_rmpp = terms->does_rmpp},
        .file = file,
        .terms = *terms,
        .id = id,
        .serial = serial,
    };
    mad_exchange_init(&agent->exchange);
    list_append(&agents, &agent->node);
    file->agents[id] = agent;

    int error = claim_methods(agent);

    if (!error)
        return (int)id;
    destroy_agent(agent);
    return error == -EADDRINUSE ? -EINVAL : error;
}

int mad_file_unregister(struct mad_file *file, uint32_t id)
{
    if (id >= MAD_FILE_AGENTS || !file->agents[id])
        return -EINVAL;
    destroy_agent(file->agents[id]);
    return 0;
}

int mad_file_send(struct mad_file *file, struct mad_message *message)
{
    struct user_agent *agent = file->agents[message->agent];
    struct wire_mad_header header = wire_mad_header_decode(message->bytes);

    if (!wire_mad_is_response(&header)) {
        header.transaction = (self.shard->member.number + 1ULL) << TRANSACTION_MEMBER_SHIFT |
                             (uint64_t)agent->serial << TRANSACTION_AGENT_SHIFT |
                             (uint32_t)header.transaction;
        wire_mad_header_encode(&header, message->bytes);
    }
    if (header.management_class == WIRE_DIRECTED_CLASS && !directed_depart(message->bytes)) {
        free(message);
        return -EINVAL;
    }
    shard_deadline_changed(self.shard);
    return mad_exchange_send(&agent->exchange, message, clock_now());
}

struct mad_message *mad_file_peek(const struct mad_file *file)
{
    struct list *node = event_queue_first(&file->queue);

    return node ? container_of(node, struct mad_message, node) : NULL;
}

void mad_file_pop(struct mad_file *file)
{
    struct mad_message *message = mad_file_peek(file);

    event_queue_remove(&file->queue, &message->node);
    file->queued--;
    free(message);
}
