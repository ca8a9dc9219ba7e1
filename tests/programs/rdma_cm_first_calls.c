/*
 * In one fresh process after another, threads make their first calls at nearly the same time. While
 * one is starting librdmacm, that has the others use commands which it otherwise leaves alone.
 */
#include "loopback.h"

#include <pthread.h>
#include <rdma/rdma_cma.h>
#include <sys/wait.h>
#include <unistd.h>

enum { PROCESSES = 200, THREADS = 8, LATEST_START_US = 2500, TIMEOUT_MS = 20000 };

static void expect_event(struct rdma_cm_id *id, enum rdma_cm_event_type type)
{
    struct rdma_cm_event *event;

    REQUIRE(!rdma_get_cm_event(id->channel, &event) && event->event == type);
    REQUIRE(!rdma_ack_cm_event(event));
}

static void *listen_and_resolve(void *delay)
{
    struct sockaddr_in address = {AF_INET, 0, {htonl(INADDR_LOOPBACK)}, {0}};
    struct rdma_cm_id *listener, *caller;

    usleep(*(unsigned *)delay);

    struct rdma_event_channel *channel = rdma_create_event_channel();

    REQUIRE(channel && !rdma_create_id(channel, &listener, NULL, RDMA_PS_TCP));
    REQUIRE(!rdma_bind_addr(listener, (struct sockaddr *)&address) && !rdma_listen(listener, 1));
    REQUIRE(rdma_get_src_port(listener));
    REQUIRE(!rdma_create_id(channel, &caller, NULL, RDMA_PS_TCP));
    REQUIRE(!rdma_resolve_addr(caller, NULL, rdma_get_local_addr(listener), TIMEOUT_MS));
    expect_event(caller, RDMA_CM_EVENT_ADDR_RESOLVED);
    REQUIRE(caller->verbs && rdma_get_dst_port(caller) == rdma_get_src_port(listener));
    REQUIRE(!rdma_resolve_route(caller, TIMEOUT_MS));
    expect_event(caller, RDMA_CM_EVENT_ROUTE_RESOLVED);
    REQUIRE(caller->route.num_paths == 1 && caller->route.path_rec->mtu == IBV_MTU_4096);
    REQUIRE(!memcmp(&caller->route.path_rec->dgid, &caller->route.addr.addr.ibaddr.sgid,
                    sizeof(union ibv_gid)));
    return NULL;
}

static void run_threads(unsigned process)
{
    pthread_t threads[THREADS];
    unsigned delays[THREADS];

    for (unsigned i = 0; i < THREADS; i++) {
        delays[i] = i * (process + PROCESSES) % LATEST_START_US;
        REQUIRE(!pthread_create(&threads[i], NULL, listen_and_resolve, &delays[i]));
    }
    for (unsigned i = 0; i < THREADS; i++)
        REQUIRE(!pthread_join(threads[i], NULL));
}

int main(void)
{
    for (unsigned process = 0; process < PROCESSES; process++) {
        int status;

        if (fork() == 0) {
            run_threads(process);
            _exit(0);
        }
        REQUIRE(wait(&status) > 0 && status == 0);
    }
    return 0;
}
