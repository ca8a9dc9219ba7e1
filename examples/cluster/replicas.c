/*
 * A log that a primary copies to its replicas with RDMA WRITEs. run.sh shows it losing a node.
 *
 *   replicas            a replica: offers its log, until it is ended
 *   replicas HOST...    the primary. Each line of its input is a record, or else a command:
 *                       "reconnect" brings lost replicas up to date; "verify" reads their logs back
 */
#include <rdma/rdma_verbs.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { RECORDS = 256, RECORD_SIZE = 64, MAX_REPLICAS = 8 };

/* What a replica tells the primary as it accepts. */
struct log_place {
    uint64_t address;
    uint32_t rkey;
};

struct replica {
    const char *host;
    struct rdma_cm_id *id; /* NULL while it is lost */
    struct ibv_mr *region;
    struct log_place place;
};

static struct {
    char log[RECORDS][RECORD_SIZE];
    char read_back[RECORDS][RECORD_SIZE];
} memory;

static size_t record_count;

static void check(bool succeeded, const char *call)
{
    if (!succeeded) {
        perror(call);
        exit(EXIT_FAILURE);
    }
}

/* With no host, it is for listening. */
static struct rdma_cm_id *make_endpoint(const char *host)
{
    struct rdma_addrinfo hints = {.ai_flags = host ? 0 : RAI_PASSIVE, .ai_port_space = RDMA_PS_TCP};
    struct ibv_qp_init_attr qp = {.cap = {1, 1, 1, 1, 0}, .sq_sig_all = 1};
    struct rdma_addrinfo *address;
    struct rdma_cm_id *id;

    check(!rdma_getaddrinfo(host ?: "0.0.0.0", "7471", &hints, &address), "rdma_getaddrinfo");
    check(!rdma_create_ep(&id, address, NULL, &qp), "rdma_create_ep");
    rdma_freeaddrinfo(address);
    return id;
}

static void be_replica(void)
{
    struct rdma_cm_id *listener = make_endpoint(NULL), *id, *previous = NULL;
    int rights = IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_READ;
    struct ibv_mr *region = NULL;

    check(!rdma_listen(listener, 1), "rdma_listen");
    puts("ready");
    for (; rdma_get_request(listener, &id) == 0; previous = id) {
        if (previous)
            rdma_destroy_ep(previous);
        if (!region)
            region = ibv_reg_mr(id->pd, memory.log, sizeof(memory.log), rights);
        check(region, "ibv_reg_mr");

        struct log_place place = {(uintptr_t)memory.log, region->rkey};

        rdma_accept(id, &(struct rdma_conn_param){.private_data = &place,
                                                  .private_data_len = sizeof(place),
                                                  .responder_resources = 1});
    }
}

/* Waits for the request that was just posted. If that has failed, the replica is lost. */
static bool finish(struct replica *replica, int post_result)
{
    struct ibv_wc wc;

    if (!post_result && rdma_get_send_comp(replica->id, &wc) == 1 && wc.status == IBV_WC_SUCCESS)
        return true;
    rdma_dereg_mr(replica->region);
    rdma_destroy_ep(replica->id);
    replica->id = NULL;
    return false;
}

/* Writes the records from `first` on. */
static bool copy(struct replica *replica, size_t first)
{
    return replica->id &&
           finish(replica, rdma_post_write(replica->id, NULL, memory.log[first],
                                           (record_count - first) * RECORD_SIZE, replica->region, 0,
                                           replica->place.address + first * RECORD_SIZE,
                                           replica->place.rkey));
}

static bool reconnect(struct replica *replica)
{
    uint8_t timeout = 13; /* 34 ms for each try, so that a loss is noticed soon */

    if (replica->id)
        return true;
    replica->id = make_endpoint(replica->host);
    replica->region = rdma_reg_msgs(replica->id, &memory, sizeof(memory));
    check(replica->region, "rdma_reg_msgs");
    rdma_set_option(replica->id, RDMA_OPTION_ID, RDMA_OPTION_ID_ACK_TIMEOUT, &timeout, 1);
    check(!rdma_connect(replica->id,
                        &(struct rdma_conn_param){.initiator_depth = 1, .retry_count = 3}),
          "rdma_connect");
    memcpy(&replica->place, replica->id->event->param.conn.private_data, sizeof(replica->place));
    return copy(replica, 0);
}

static bool is_complete(struct replica *replica)
{
    memset(memory.read_back, 0xff, sizeof(memory.read_back));
    return replica->id &&
           finish(replica, rdma_post_read(replica->id, NULL, memory.read_back,
                                          sizeof(memory.read_back), replica->region, 0,
                                          replica->place.address, replica->place.rkey)) &&
           memcmp(memory.read_back, memory.log, sizeof(memory.log)) == 0;
}

static bool append(struct replica *replica)
{
    return copy(replica, record_count - 1);
}

int main(int argc, char **argv)
{
    struct replica replicas[MAX_REPLICAS] = {0};
    int count = argc - 1 < MAX_REPLICAS ? argc - 1 : MAX_REPLICAS;
    char line[RECORD_SIZE];

    setlinebuf(stdout);
    if (!count)
        be_replica();
    for (int i = 0; i < count; i++) {
        replicas[i].host = argv[1 + i];
        reconnect(&replicas[i]);
    }
    while (record_count < RECORDS && fgets(line, sizeof(line), stdin)) {
        line[strcspn(line, "\n")] = '\0';

        bool (*step)(struct replica *) = strcmp(line, "reconnect") == 0 ? reconnect
                                         : strcmp(line, "verify") == 0  ? is_complete
                                                                        : append;

        if (step == append)
            memcpy(memory.log[record_count++], line, strlen(line));
        printf("%s:", line);
        for (int i = 0; i < count; i++)
            printf(" %s %s", replicas[i].host, step(&replicas[i]) ? "ok" : "LOST");
        putchar('\n');
    }
    return EXIT_SUCCESS;
}
