#include "mad/sa_client.h"

#include "base/bytes.h"

#define RETRY_INTERVAL (500 * MILLISECOND)

enum { STATUS_BUSY = 1, MEMBER_SHIFT = 48 };

static struct sa_query *query_at(struct list *node)
{
    return container_of(node, struct sa_query, node);
}

/* Each try goes to the manager that the port has by then. */
static void send_query(struct sa_client *client, const struct sa_query *query)
{
    const struct subnet_port *record = port_record(query->port);
    int pkey_index = port_match_pkey(query->port, WIRE_DEFAULT_PKEY);
    uint8_t mad[WIRE_MAD_SIZE] = {0};
    struct wire_path path = {.remote_lid = record->manager_lid,
                             .pkey = record->pkeys[MAX(pkey_index, 0)],
                             .service_level = record->manager_service_level};

    if (!record->manager_lid || port_start_path(query->port, 0, &path))
        return;
    wire_mad_header_encode(&(struct wire_mad_header){.base_version = WIRE_MAD_BASE_VERSION,
                                                     .management_class = WIRE_SA_CLASS,
                                                     .class_version = WIRE_SA_VERSION,
                                                     .method = query->method,
                                                     .transaction = query->transaction,
                                                     .attribute = query->attribute},
                           mad);
    store_be64(mad + WIRE_SA_COMPONENTS_AT, query->components);
    memcpy(mad + WIRE_SA_DATA_AT, query->record, sizeof(query->record));
    gsi_send(client->gsi, &path, mad, sizeof(mad));
}

static void receive(struct mad_agent *agent, const uint8_t *mad, size_t size,
                    const struct wire_path *path)
{
    struct sa_client *client = container_of(agent, struct sa_client, agent);

    if (size != WIRE_MAD_SIZE)
        return;

    struct wire_mad_header header = wire_mad_header_decode(mad);

    if (!(header.method & WIRE_MAD_RESPONSE) || (header.status & STATUS_BUSY))
        return;
    list_for_each (node, &client->queries) {
        struct sa_query *query = query_at(node);

        if (query->transaction != header.transaction || query->port->index != path->port)
            continue;
        sa_cancel(query);
        query->status = header.status;
        if (header.status || header.attribute != query->attribute)
            query->done(query, NULL, -EINVAL);
        else
            query->done(query, mad + WIRE_SA_DATA_AT, 0);
        return;
    }
}

void sa_client_init(struct sa_client *client, struct gsi *gsi, int member)
{
    *client = (struct sa_client){.agent = {.management_class = WIRE_SA_CLASS, .receive = receive},
                                 .gsi = gsi,
                                 .next_transaction = (uint64_t)(member + 1) << MEMBER_SHIFT};
    list_init(&client->queries);
    gsi_add_agent(gsi, &client->agent);
}

void sa_ask(struct sa_client *client, struct sa_query *query)
{
    query->transaction = client->next_transaction;
    client->next_transaction =
        (query->transaction >> 32 << 32) | (uint32_t)(query->transaction + 1);
    query->gives_up_at = query->next_try = 0;
    query->status = 0;
    if (query->done)
        list_append(&client->queries, &query->node);
    send_query(client, query);
}

uint64_t sa_advance(struct sa_client *client, uint64_t now)
{
    uint64_t deadline = TIME_NEVER;

    list_for_each (node, &client->queries) {
        struct sa_query *query = query_at(node);

        if (!query->gives_up_at) {
            query->gives_up_at = now + query->patience;
            query->next_try = now + RETRY_INTERVAL;
        } else if (query->next_try <= now && query->gives_up_at <= now) {
            sa_cancel(query);
            query->done(query, NULL, -ETIMEDOUT);
            continue;
        } else if (query->next_try <= now) {
            query->next_try = now + RETRY_INTERVAL;
            send_query(client, query);
        }
        deadline = MIN(deadline, query->next_try);
    }
    return deadline;
}
