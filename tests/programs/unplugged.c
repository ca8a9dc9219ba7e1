/* Connects to itself with librdmacm, gives `softhca fault` its arguments in turn, and tells what it
 * sees. */
#include "base/errno_names.h"
#include "rig.h"

#include <arpa/inet.h>
#include <poll.h>
#include <rdma/rdma_cma.h>
#include <spawn.h>
#include <string.h>
#include <sys/wait.h>

static struct rdma_event_channel *channel;
static struct rdma_cm_id *listener, *client, *server;
static struct ibv_pd *pd;

static struct rdma_cm_id *await(enum rdma_cm_event_type type)
{
    struct rdma_cm_event *event;

    REQUIRE(!rdma_get_cm_event(channel, &event) && event->event == type);

    struct rdma_cm_id *id = event->id;

    rdma_ack_cm_event(event);
    return id;
}

static void give_qp(struct rdma_cm_id *id)
{
    REQUIRE(!rdma_create_qp(
        id, pd, &(struct ibv_qp_init_attr){.cap = {1, 1, 1, 1, 0}, .qp_type = IBV_QPT_RC}));
}

static void connect_to_self(void)
{
    struct sockaddr_in address = {
        AF_INET, rdma_get_src_port(listener), {htonl(INADDR_LOOPBACK)}, {0}};

    REQUIRE(!rdma_create_id(channel, &client, NULL, RDMA_PS_TCP));
    REQUIRE(!rdma_resolve_addr(client, NULL, (void *)&address, 5000));
    await(RDMA_CM_EVENT_ADDR_RESOLVED);
    REQUIRE(!rdma_resolve_route(client, 5000));
    await(RDMA_CM_EVENT_ROUTE_RESOLVED);
    REQUIRE((pd = ibv_alloc_pd(client->verbs)));
    give_qp(client);
    REQUIRE(!rdma_connect(client, &(struct rdma_conn_param){0}));
    give_qp(server = await(RDMA_CM_EVENT_CONNECT_REQUEST));
    REQUIRE(!rdma_accept(server, NULL));
    await(RDMA_CM_EVENT_ESTABLISHED);
    await(RDMA_CM_EVENT_ESTABLISHED);
}

static void tear_down(void)
{
    rdma_destroy_qp(client);
    rdma_destroy_qp(server);
    REQUIRE(!ibv_dealloc_pd(pd) && !rdma_destroy_id(client) && !rdma_destroy_id(server));
}

static void fault(char *rule)
{
    pid_t child;
    int status;

    REQUIRE(!posix_spawnp(&child, "softhca", NULL, NULL, (char *[]){"softhca", "fault", rule, NULL},
                          environ));
    REQUIRE(waitpid(child, &status, 0) == child && !status);
}

static void show(const char *what, bool has_failed)
{
    printf("%s %s\n", what, has_failed ? errno_symbol(errno) : "ok");
}

static void show_events(void)
{
    struct rdma_cm_event *event;
    struct ibv_async_event async;

    for (int i = 0; i < 2; i++) {
        REQUIRE(!rdma_get_cm_event(channel, &event) && event->id != listener);
        puts(rdma_event_str(event->event));
        rdma_ack_cm_event(event);
    }
    REQUIRE(poll(&(struct pollfd){channel->fd, POLLIN, 0}, 1, 0) == 0);
    REQUIRE(!ibv_get_async_event(pd->context, &async));
    puts(ibv_event_type_str(async.event_type));
    ibv_ack_async_event(&async);
}

static void show_device(void)
{
    static char bytes[8];
    struct ibv_port_attr port;
    int count;

    ibv_free_device_list(ibv_get_device_list(&count));
    printf("devices %d\n", count);
    show("sysfs", access("/sys/class/infiniband/softhca0", F_OK));

    struct ibv_context *context = ibv_open_device(pd->context->device);

    show("open", !context);
    REQUIRE(!context || !ibv_close_device(context));
    show("query", ibv_query_port(pd->context, 1, &port));

    struct ibv_mr *mr = ibv_reg_mr(pd, bytes, sizeof(bytes), 0);

    show("register", !mr);
    REQUIRE(!mr || !ibv_dereg_mr(mr));
    show("modify", ibv_modify_qp(client->qp, &(struct ibv_qp_attr){.min_rnr_timer = 1},
                                 IBV_QP_MIN_RNR_TIMER));
}

int main(int argc, char **argv)
{
    REQUIRE(argc > 1 && (channel = rdma_create_event_channel()));
    REQUIRE(!rdma_create_id(channel, &listener, NULL, RDMA_PS_TCP) && !rdma_listen(listener, 1));
    connect_to_self();
    fault(argv[1]);
    show_events();
    show_device();
    if (argc > 2) {
        show("accept", rdma_accept(server, NULL));
        fault(argv[2]);
        show_device();
    }
    tear_down();
    while (poll(&(struct pollfd){channel->fd, POLLIN, 0}, 1, 0))
        await(RDMA_CM_EVENT_DISCONNECTED);
    connect_to_self();
    puts("connected again");
    tear_down();
    return 0;
}
