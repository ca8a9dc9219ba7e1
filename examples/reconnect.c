/*
 * A client that copies records to a server's log, and reconnects whenever a request fails. Both are
 * threads of this program, so that one command tests the recovery:
 *
 *   cc reconnect.c -o reconnect -lrdmacm -libverbs -pthread
 *   softhca run --fault error=retry_exc_err,every=300 ./reconnect
 *   softhca run --fault drop=0.3,op=write --time-scale 0.001 --seed 7 ./reconnect
 */
#include <pthread.h>
#include <rdma/rdma_verbs.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { RECORDS = 1000, MAX_CONNECTIONS = 100 };

/* What the server tells a client as it accepts. */
struct log_place {
    uint64_t address;
    uint32_t rkey;
};

static uint64_t server_log[RECORDS];

static void check(bool succeeded, const char *call)
{
    if (!succeeded) {
        perror(call);
        exit(EXIT_FAILURE);
    }
}

static struct rdma_cm_id *make_endpoint(int flags)
{
    struct rdma_addrinfo hints = {.ai_flags = flags, .ai_port_space = RDMA_PS_TCP}, *address;
    struct ibv_qp_init_attr qp = {.cap = {1, 1, 1, 1, sizeof(uint64_t)}, .sq_sig_all = 1};
    struct rdma_cm_id *id;

    check(!rdma_getaddrinfo("127.0.0.1", "7471", &hints, &address), "rdma_getaddrinfo");
    check(!rdma_create_ep(&id, address, NULL, &qp), "rdma_create_ep");
    rdma_freeaddrinfo(address);
    return id;
}

/* A new connection replaces the one before. */
static void *serve(void *listener)
{
    struct rdma_cm_id *id, *previous = NULL;
    struct ibv_mr *region = NULL;

    while (rdma_get_request(listener, &id) == 0) {
        if (previous)
            rdma_destroy_ep(previous);
        previous = id;
        if (!region)
            region = rdma_reg_write(id, server_log, sizeof(server_log));
        check(region, "rdma_reg_write");

        struct log_place place = {(uintptr_t)server_log, region->rkey};

        rdma_accept(id, &(struct rdma_conn_param){.private_data = &place,
                                                  .private_data_len = sizeof(place)});
    }
    return NULL;
}

/* A request that failed may have been carried out, so writing a record again must be harmless. */
static bool write_record(struct rdma_cm_id *id, struct log_place place, uint64_t record)
{
    struct ibv_wc wc;

    return rdma_post_write(id, NULL, &record, sizeof(record), NULL, IBV_SEND_INLINE,
                           place.address + record * sizeof(record), place.rkey) == 0 &&
           rdma_get_send_comp(id, &wc) == 1 && wc.status == IBV_WC_SUCCESS;
}

/* Goes as far as one connection lasts. Returns the first record that is not known to be there. */
static unsigned copy_from(unsigned record)
{
    struct rdma_cm_id *id = make_endpoint(0);
    struct log_place place;

    if (rdma_connect(id, &(struct rdma_conn_param){.retry_count = 3}) == 0) {
        memcpy(&place, id->event->param.conn.private_data, sizeof(place));
        while (record < RECORDS && write_record(id, place, record))
            record++;
    }
    rdma_destroy_ep(id);
    return record;
}

int main(void)
{
    struct rdma_cm_id *listener = make_endpoint(RAI_PASSIVE);
    unsigned connections = 0, intact = 0;
    pthread_t server;

    memset(server_log, 0xff, sizeof(server_log));
    check(!rdma_listen(listener, 1), "rdma_listen");
    check(!pthread_create(&server, NULL, serve, listener), "pthread_create");
    for (unsigned next = 0; next < RECORDS && connections < MAX_CONNECTIONS; connections++)
        next = copy_from(next);
    for (unsigned record = 0; record < RECORDS; record++)
        intact += server_log[record] == record;
    printf("%u of %d records are intact, after %u connections\n", intact, RECORDS, connections);
    return intact == RECORDS ? EXIT_SUCCESS : EXIT_FAILURE;
}
