/*
 * A process's tables are a memfd, which its owner may open through /proc. The depths of queues are
 * not published, so that they cost the data path nothing: they are read from its memory.
 */
#include "cli/inspect.h"

#include "adapter/adapter.h"
#include "hca/sequence.h"
#include "verbs/qp.h"

#include <dirent.h>
#include <fcntl.h>
#include <stdio.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#define TABLES_LINK "/memfd:softhca-tables"

#define set_number(object, name, value) json_object_set_new(object, name, json_integer(value))

struct subject {
    const struct tables *tables;
    int memory; /* -1 where only a debugger may read it */
};

static int open_entry(pid_t process, const char *name)
{
    char path[64];

    snprintf(path, sizeof(path), "/proc/%d/%s", process, name);
    return open(path, O_RDONLY | O_CLOEXEC);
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

static const struct tables *map_if_tables(int directory, const char *name)
{
    char target[sizeof(TABLES_LINK)] = "";
    void *tables = MAP_FAILED;
    struct stat status;

    if (readlinkat(directory, name, target, sizeof(target) - 1) < 0 ||
        strcmp(target, TABLES_LINK) != 0)
        return NULL;

    int fd = openat(directory, name, O_RDONLY | O_CLOEXEC);

    if (fd < 0)
        return NULL;
    if (fstat(fd, &status) == 0 && status.st_size == sizeof(struct tables))
        tables = mmap(NULL, sizeof(struct tables), PROT_READ, MAP_SHARED, fd, 0);
    close(fd);
    return tables == MAP_FAILED ? NULL : tables;
}

/* It closes the descriptors of its peers' tables at once, so the lowest is its own. */
static const struct tables *map_tables(pid_t process)
{
    int fd = open_entry(process, "fd");
    DIR *directory = fd < 0 ? NULL : fdopendir(fd);
    const struct tables *tables = NULL;

    if (!directory)
        return NULL;
    for (const struct dirent *entry; !tables && (entry = readdir(directory));)
        tables = map_if_tables(fd, entry->d_name);
    closedir(directory);
    return tables;
}

static bool peek(const struct subject *subject, uint64_t address, void *to, size_t size)
{
    return pread(subject->memory, to, size, (off_t)address) == (ssize_t)size;
}

static json_t *device_name(unsigned index)
{
    return json_sprintf("softhca%u", index);
}

static void add_queues(json_t *object, const struct subject *subject, uint32_t place)
{
    struct number_use use;
    struct qp qp;

    if (!peek(subject, subject->tables->number_uses + place * sizeof(use), &use, sizeof(use)) ||
        !peek(subject, (uintptr_t)use.qp - offsetof(struct qp, engine), &qp, sizeof(qp)) ||
        qp.ibv.qp_num != subject->tables->qps[place].qpn)
        return;

    const struct hca_requester *requester = &qp.engine.hca.requester;

    set_number(object, "sends_outstanding", qp.sends.posted - requester->oldest);
    set_number(object, "send_slots_used", qp.sends.posted - qp.sends.freed);
    set_number(object, "send_depth", qp.sends.depth);
    set_number(object, "receives_posted", qp.receives.posted_count);
    set_number(object, "receive_depth", qp.receives.depth);
    set_number(object, "retries", requester->retries);
    set_number(object, "rnr_retries", requester->rnr_retries ? requester->rnr_naks : 0);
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

static json_t *describe_qp(const struct subject *subject, uint32_t place)
{
    const struct hca_qp_shared *qp = &subject->tables->qps[place];
    char gid[WIRE_GID_TEXT_SIZE];
    json_t *object =
        json_pack("{si ss ss so si so}", "qpn", qp->qpn, "type", hca_qp_type_name(qp->type),
                  "state", hca_qp_state_name(qp->state), "device", device_name(qp->attributes.port),
                  "expected_psn", sequence_psn(sequence_load(qp)), "last_error", last_error(qp));

    if (qp->attributes.path.roce_version) {
        set_number(object, "peer_qpn", qp->attributes.peer_qpn);
        json_object_set_new(object, "peer_gid",
                            json_string(wire_gid_format(&qp->attributes.path.remote, gid)));
    }
    add_queues(object, subject, place);
    return object;
}

static json_t *describe_qps(const struct subject *subject)
{
    json_t *qps = json_array();

    for (uint32_t block = 0; block < FABRIC_BLOCKS; block++) {
        int first = place_of_number(subject->tables, block * BLOCK_SIZE);

        for (uint32_t i = 0; first >= 0 && i < BLOCK_SIZE; i++)
            if (subject->tables->qps[first + i].qpn)
                json_array_append_new(qps, describe_qp(subject, first + i));
    }
    return qps;
}

static json_t *describe_queues(const struct subject *subject, enum census_kind kind)
{
    const struct census *census = &subject->tables->census;
    json_t *queues = json_array();
    struct srq srq;
    struct cq cq;

    for (uint32_t i = 0; i < MIN(census->used, CENSUS_ENTRIES); i++) {
        struct census_entry entry = census->entries[i];

        if (entry.kind != kind)
            continue;

        json_t *queue = json_pack("{si so}", "number", i + 1, "device", device_name(entry.device));

        if (kind == CENSUS_CQ && peek(subject, entry.address, &cq, sizeof(cq)))
            json_object_update_new(queue,
                                   json_pack("{si si sb sb}", "entries", cq.count - cq.holes,
                                             "depth", cq.ibv.cqe, "armed", cq.arming != HCA_UNARMED,
                                             "failed", cq.has_overrun));
        if (kind == CENSUS_SRQ && peek(subject, entry.address, &srq, sizeof(srq)))
            json_object_update_new(queue, json_pack("{si si}", "entries", srq.receives.posted_count,
                                                    "depth", srq.receives.depth));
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

json_t *inspect_process(pid_t process)
{
    struct subject subject = {map_tables(process), open_entry(process, "mem")};
    char name[32], state;

    inspect_status(process, name, &state);

    json_t *object = json_pack("{si ss sb sb}", "pid", process, "command", name, "stopped",
                               state == 'T' || state == 't', "depths_known", subject.memory >= 0);

    if (subject.tables) {
        json_object_update_new(object, json_pack("{so so so so}", "qps", describe_qps(&subject),
                                                 "cqs", describe_queues(&subject, CENSUS_CQ),
                                                 "srqs", describe_queues(&subject, CENSUS_SRQ),
                                                 "regions", describe_regions(subject.tables)));
        munmap((void *)subject.tables, sizeof(struct tables));
    }
    if (subject.memory >= 0)
        close(subject.memory);
    return object;
}
