/* What a member publishes: its tables, a memfd that their owner's user may open through /proc. */
#include "cli/inspect.h"

#include "hca/sequence.h"

#include <fcntl.h>
#include <stdio.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#define set_number(object, name, value) json_object_set_new(object, name, json_integer(value))

static int open_entry(pid_t process, const char *name)
{
    char path[64];

    snprintf(path, sizeof(path), "/proc/%d/%s", process, name);
    return open(path, O_RDONLY | O_CLOEXEC | O_NONBLOCK | O_NOCTTY);
}

void inspect_status(pid_t process, char name[32], char *state)
{
    char line[128] = "";
    int fd = open_entry(process, "stat");
    bool is_read = fd >= 0 && read(fd, line, sizeof(line) - 1) > 0;
    const char *start = strchr(line, '('), *end = strrchr(line, ')');

    if (fd >= 0)
        close(fd);
    is_read = is_read && start && end > start && end[1];
    snprintf(name, 32, "%.*s", is_read ? (int)(end - start - 1) : 1, is_read ? start + 1 : "?");
    for (char *at = name; *at; at++)
        if (*at < ' ' || *at > '~')
            *at = '?';
    *state = is_read ? end[2] : '?';
}

static const struct tables *map_tables(pid_t process, int number)
{
    void *tables = MAP_FAILED;
    struct stat status;
    char name[32];

    snprintf(name, sizeof(name), "fd/%d", number);

    int fd = open_entry(process, name);

    if (fd < 0)
        return NULL;
    if (fstat(fd, &status) == 0 && status.st_size == sizeof(struct tables))
        tables = mmap(NULL, sizeof(struct tables), PROT_READ, MAP_SHARED, fd, 0);
    close(fd);
    return tables == MAP_FAILED ? NULL : tables;
}

static json_t *device_name(const struct tables *tables, unsigned port)
{
    char name[16];

    return json_string(
        fabric_device_name(tables->is_card ? CARD_COUNTERS : port, tables->is_mlx5, name));
}

static void add_gauges(json_t *object, const struct hca_qp_gauges *gauges)
{
    set_number(object, "sends_outstanding", gauges->sends_posted - gauges->sends_completed);
    set_number(object, "send_slots_used", gauges->sends_posted - gauges->sends_freed);
    set_number(object, "send_depth", gauges->send_depth);
    set_number(object, "receives_posted", gauges->receives_posted);
    set_number(object, "receive_depth", gauges->receive_depth);
    set_number(object, "retries", gauges->retries);
    set_number(object, "rnr_retries", gauges->rnr_retries ? gauges->rnr_naks : 0);
}

static json_t *last_error(const struct hca_qp_shared *qp)
{
    char text[200];

    hca_explain(&qp->diagnosis, text, sizeof(text));
    if (!qp->last_status)
        return qp->diagnosis.cause ? json_string(text) : json_null();
    if (qp->last_status >= HCA_REMOTE_INVALID_REQUEST)
        return json_string(hca_status_name(qp->last_status));
    return json_sprintf("%s: %s", hca_status_name(qp->last_status), text);
}

static json_t *describe_qp(const struct tables *tables, const struct hca_qp_shared *qp)
{
    const struct wire_path *path = &qp->attributes.path;
    char gid[WIRE_GID_TEXT_SIZE];
    json_t *object = json_pack("{si ss ss so si so}", "qpn", qp->qpn, "type",
                               hca_qp_type_name(qp->type), "state", hca_qp_state_name(qp->state),
                               "device", device_name(tables, qp->attributes.port), "expected_psn",
                               sequence_psn(sequence_load(qp)), "last_error", last_error(qp));

    if (path->protocol)
        set_number(object, "peer_qpn", qp->attributes.peer_qpn);
    if (path->protocol == WIRE_INFINIBAND)
        set_number(object, "peer_lid", path->remote_lid);
    if (path->protocol && wire_path_has_grh(path))
        json_object_set_new(object, "peer_gid", json_string(wire_gid_format(&path->remote, gid)));
    if (qp->gauges.has_queues)
        add_gauges(object, &qp->gauges);
    return object;
}

static json_t *describe_qps(const struct tables *tables)
{
    json_t *qps = json_array();

    for (uint32_t block = 0; block < FABRIC_BLOCKS; block++) {
        int first = place_of_number(tables, block * FABRIC_BLOCK_SIZE);

        for (uint32_t i = 0; first >= 0 && i < FABRIC_BLOCK_SIZE; i++)
            if (tables->qps[first + i].qpn)
                json_array_append_new(qps, describe_qp(tables, &tables->qps[first + i]));
    }
    return qps;
}

static json_t *describe_queues(const struct tables *tables, enum queue_kind kind)
{
    json_t *queues = json_array();

    for (uint32_t i = 0; i < MIN(tables->queues_used, TABLES_MAX_QUEUES); i++) {
        struct queue_gauges gauges = tables->queues[i];

        if (gauges.kind != kind)
            continue;

        json_t *queue = json_pack(
            "{si so si si}", "number", gauges.number, "device", device_name(tables, gauges.port),
            "entries", gauges.entries - MIN(gauges.holes, gauges.entries), "depth", gauges.depth);

        if (kind == QUEUE_CQ)
            json_object_update_new(
                queue, json_pack("{sb sb}", "armed", gauges.is_armed, "failed", gauges.has_failed));
        json_array_append_new(queues, queue);
    }
    return queues;
}

static json_t *describe_regions(const struct tables *tables)
{
    json_t *regions = json_array();

    for (uint32_t slot = 0; slot < MIN(tables->keys_used, TABLES_MAX_KEYS); slot++) {
        const struct hca_key *key = &tables->keys[slot];
        char rights[] = "lwrab";

        if (!key->valid)
            continue;
        for (unsigned bit = 0; rights[bit]; bit++)
            if (!(key->access >> bit & 1))
                rights[bit] = '-';
        json_array_append_new(
            regions,
            json_pack("{sI ss si so sI ss}", "rkey", (json_int_t)key->key, "kind",
                      key->kind >= HCA_KEY_WINDOW_1 ? "window" : "region", "pd", key->pd, "address",
                      json_sprintf("%#llx", (unsigned long long)key->iova), "length",
                      (json_int_t)MIN(key->length, INT64_MAX), "access", rights));
    }
    return regions;
}

json_t *inspect_member(const struct fabric *fabric, int member, pid_t process)
{
    unsigned shard = 0;
    int number = fabric_find_tables(fabric, member, &shard);
    char name[32], state;

    if (shard)
        return NULL;
    inspect_status(process, name, &state);

    const struct tables *tables = number < 0 ? NULL : map_tables(process, number);
    json_t *object =
        json_pack("{si ss sb sb}", "pid", process, "command", name, "stopped",
                  state == 'T' || state == 't', "depths_known", tables && !tables->is_card);

    if (!tables)
        return object;
    json_object_update_new(
        object, json_pack("{sb so so so so}", "card", tables->is_card, "qps", describe_qps(tables),
                          "cqs", describe_queues(tables, QUEUE_CQ), "srqs",
                          describe_queues(tables, QUEUE_SRQ), "regions", describe_regions(tables)));
    munmap((void *)tables, sizeof(struct tables));
    return object;
}
