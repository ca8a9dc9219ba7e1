/* The connection manager's addresses, events and costs. Most cases hold both ends. */
#include "cases.h"
#include "rig.h"

#include <arpa/inet.h>
#include <dlfcn.h>
#include <netdb.h>
#include <poll.h>
#include <rdma/rdma_verbs.h>
#include <stdatomic.h>
#include <sys/resource.h>
#include <sys/wait.h>
#include <time.h>

enum { PORT = 7471, USER_EVENT = 18, ADDRINFO_RESOLVED = 16 };

static struct rdma_event_channel *channel;

/* The text may name a scope. */
static struct sockaddr *address(const char *text, unsigned port)
{
    static struct sockaddr_in6 result;
    struct addrinfo *found;

    REQUIRE(text &&
            !getaddrinfo(text, NULL, &(struct addrinfo){.ai_flags = AI_NUMERICHOST}, &found));
    memcpy(&result, found->ai_addr, found->ai_addrlen);
    freeaddrinfo(found);
    result.sin6_port = htons(port);
    return (struct sockaddr *)&result;
}

static struct rdma_cm_id *new_id(enum rdma_port_space space)
{
    struct rdma_cm_id *id;

    REQUIRE(!rdma_create_id(channel, &id, NULL, space));
    return id;
}

static struct rdma_cm_event expect_event(int type)
{
    struct rdma_cm_event *event, copy;

    REQUIRE(poll(&(struct pollfd){channel->fd, POLLIN, 0}, 1, 100000) == 1);
    REQUIRE(!rdma_get_cm_event(channel, &event));
    copy = *event;
    REQUIRE(!rdma_ack_cm_event(event) && (int)copy.event == type);
    return copy;
}

static void report_bind(const char *text)
{
    struct rdma_cm_id *id = new_id(RDMA_PS_TCP);

    if (rdma_bind_addr(id, address(text, PORT)))
        printf("%d\n", errno);
    else
        puts(id->verbs ? id->verbs->device->name : "none");
}

/* Binds to each address on the input, and prints the errno or the device. */
static void bind_each(void)
{
    char text[64];

    setlinebuf(stdout);
    while (scanf("%63s", text) == 1)
        report_bind(text);
}

static struct rdma_cm_id *listen_on(unsigned port)
{
    struct rdma_cm_id *id = new_id(RDMA_PS_TCP);

    REQUIRE(!rdma_bind_addr(id, address("127.0.0.1", port)) && !rdma_listen(id, 0));
    return id;
}

static struct rdma_cm_id *aim_at_host(const char *host, unsigned port)
{
    struct rdma_cm_id *id = new_id(RDMA_PS_TCP);

    REQUIRE(!rdma_resolve_addr(id, NULL, address(host, port), 1000));
    expect_event(RDMA_CM_EVENT_ADDR_RESOLVED);
    REQUIRE(!rdma_resolve_route(id, 1000));
    expect_event(RDMA_CM_EVENT_ROUTE_RESOLVED);
    return id;
}

static struct rdma_cm_id *aim_at(unsigned port)
{
    return aim_at_host("127.0.0.1", port);
}

static void give_qp(struct rdma_cm_id *id)
{
    REQUIRE(!rdma_create_qp(
        id, NULL, &(struct ibv_qp_init_attr){.cap = {1, 1, 1, 1, 0}, .qp_type = IBV_QPT_RC}));
}

static void accept_what_is_offered(void)
{
    listen_on(PORT);

    struct rdma_cm_id *client = aim_at(PORT);

    give_qp(client);
    REQUIRE(!rdma_connect(client, NULL)); /* which asks for the most that the device allows */

    struct rdma_cm_event request = expect_event(RDMA_CM_EVENT_CONNECT_REQUEST);
    struct ibv_qp_attr attr;

    give_qp(request.id);
    request.param.conn.private_data_len = 0;
    REQUIRE(!rdma_accept(request.id, &request.param.conn));
    expect_event(RDMA_CM_EVENT_ESTABLISHED);
    expect_event(RDMA_CM_EVENT_ESTABLISHED);
    REQUIRE(
        !ibv_query_qp(client->qp, &attr, IBV_QP_MAX_QP_RD_ATOMIC, &(struct ibv_qp_init_attr){0}));
    REQUIRE(attr.max_rd_atomic == request.param.conn.responder_resources);
}

/* Without QPs. Returns the server's id. */
static struct rdma_cm_id *start_connecting(struct rdma_cm_id *client, uint32_t qpn)
{
    REQUIRE(!rdma_connect(client, &(struct rdma_conn_param){.qp_num = qpn}));
    return expect_event(RDMA_CM_EVENT_CONNECT_REQUEST).id;
}

static void finish_connecting(struct rdma_cm_id *client, struct rdma_cm_id *server, uint32_t qpn)
{
    REQUIRE(!rdma_accept(server, &(struct rdma_conn_param){.qp_num = qpn}));
    expect_event(RDMA_CM_EVENT_CONNECT_RESPONSE);
    REQUIRE(!rdma_establish(client));
    expect_event(RDMA_CM_EVENT_ESTABLISHED);
}

/* The server hears of it, and never agrees. */
static void unanswered_disconnect(void)
{
    listen_on(PORT);

    struct rdma_cm_id *client = aim_at(PORT);

    finish_connecting(client, start_connecting(client, 2), 3);
    REQUIRE(!rdma_disconnect(client) && expect_event(RDMA_CM_EVENT_DISCONNECTED).status == 0);
    REQUIRE(expect_event(RDMA_CM_EVENT_DISCONNECTED).status == -ETIMEDOUT);
    REQUIRE(expect_event(RDMA_CM_EVENT_TIMEWAIT_EXIT).status == 0);
}

/* Fails if an earlier connection has an event. */
static void connect_to_server(void)
{
    static uint32_t qpn = 2;
    struct rdma_cm_id *client = aim_at_host(getenv("SERVER"), PORT);

    REQUIRE(!rdma_connect(client, &(struct rdma_conn_param){.qp_num = qpn++}));
    expect_event(RDMA_CM_EVENT_CONNECT_RESPONSE);
    REQUIRE(!rdma_establish(client));
    puts("connected");
}

/* Other libraries' destructors run after those of a preloaded one. */
static void destructor_of_a_library(void)
{
    void *plugin = dlopen(getenv("PLUGIN"), RTLD_NOW);

    REQUIRE(plugin);
    connect_to_server();
    *(void (**)(void))dlsym(plugin, "plugin_unloading") = connect_to_server;
}

static _Atomic bool is_out_of_memory;

#if defined(__GLIBC__) && !defined(__SANITIZE_ADDRESS__)

void *__libc_malloc(size_t size);

/* librdmacm is not under test. */
void *malloc(size_t size)
{
    Dl_info place;

    if (is_out_of_memory && dladdr(__builtin_return_address(0), &place) &&
        strstr(place.dli_fname, "libsofthca")) {
        errno = ENOMEM;
        return NULL;
    }
    return __libc_malloc(size);
}

#endif

static void events_without_memory(void)
{
    listen_on(PORT);

    struct rdma_cm_id *client = aim_at(PORT), *server = start_connecting(client, 2), *another;

    is_out_of_memory = true;
    REQUIRE(rdma_create_id(channel, &another, NULL, RDMA_PS_TCP) && errno == ENOMEM);
    finish_connecting(client, server, 3);
    REQUIRE(!rdma_disconnect(client) && expect_event(RDMA_CM_EVENT_DISCONNECTED).id == server);
    REQUIRE(!rdma_disconnect(server) && expect_event(RDMA_CM_EVENT_DISCONNECTED).id == client);
    expect_event(RDMA_CM_EVENT_TIMEWAIT_EXIT);
    expect_event(RDMA_CM_EVENT_TIMEWAIT_EXIT);
}

/* Each child dies with the port. There are more of them than member numbers go round. */
static void ports_of_the_dead(void)
{
    for (int round = 0, status; round < 70; round++) {
        pid_t child = fork();

        if (child == 0) {
            channel = rdma_create_event_channel();
            listen_on(PORT + round % 2);
            _exit(0);
        }
        REQUIRE(waitpid(child, &status, 0) == child && status == 0);
    }
    listen_on(PORT);
}

static void expect_children_to_succeed(void)
{
    for (int status; wait(&status) > 0;)
        REQUIRE(status == 0);
}

/* Each port has exactly one winner. They all take the ports in one order, and so keep meeting. */
static void racing_binds(void)
{
    enum { RACERS = 4, PORTS = 3000 };
    atomic_int *wins = mmap(NULL, (PORTS + 1) * sizeof(*wins), PROT_READ | PROT_WRITE,
                            MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    atomic_int *arrivals = &wins[PORTS];

    for (int racer = 0; racer < RACERS; racer++) {
        if (fork())
            continue;
        channel = rdma_create_event_channel();
        for (++*arrivals; *arrivals < RACERS;)
            usleep(100);
        for (unsigned port = 0; port < PORTS; port++)
            wins[port] += !rdma_bind_addr(new_id(RDMA_PS_TCP), address("0.0.0.0", 1 + port));
        for (++*arrivals; *arrivals < 2 * RACERS;)
            usleep(1000);
        _exit(0);
    }
    expect_children_to_succeed();
    for (unsigned port = 0; port < PORTS; port++)
        REQUIRE(wins[port] == 1);
}

enum { LAST_WORDS = 64, PARTINGS = 30 };

static struct ibv_mr *prepare_to_talk(struct rdma_cm_id *id)
{
    static char words[8];

    REQUIRE(!rdma_create_qp(id, NULL,
                            &(struct ibv_qp_init_attr){.cap = {LAST_WORDS, LAST_WORDS, 1, 1, 0},
                                                       .qp_type = IBV_QPT_RC,
                                                       .sq_sig_all = 1}));

    struct ibv_mr *mr = rdma_reg_msgs(id, words, sizeof(words));

    REQUIRE(mr);
    return mr;
}

static void expect_successes(struct ibv_cq *cq)
{
    struct ibv_wc wc;

    for (int seen = 0; seen < LAST_WORDS; seen++) {
        while (ibv_poll_cq(cq, 1, &wc) == 0)
            continue;
        REQUIRE(wc.status == IBV_WC_SUCCESS);
    }
}

static void hear_and_leave(void)
{
    static unsigned round;
    struct rdma_cm_id *id = expect_event(RDMA_CM_EVENT_CONNECT_REQUEST).id;
    struct ibv_mr *mr = prepare_to_talk(id);

    for (int i = 0; i < LAST_WORDS; i++)
        REQUIRE(!rdma_post_recv(id, NULL, mr->addr, mr->length, mr));
    REQUIRE(!rdma_accept(id, NULL));
    expect_successes(id->recv_cq);

    struct ibv_qp *qp = id->qp;

    /* Unlike rdma_disconnect(), destroying the id leaves the QP as it is. */
    REQUIRE((round++ % 2 || !rdma_disconnect(id)) && !rdma_destroy_id(id));
    usleep(5000);
    REQUIRE(!ibv_destroy_qp(qp));
}

/* It looks at its completions only after it has agreed to part, which flushes what is left. */
static void speak(void)
{
    struct rdma_cm_id *id = aim_at(PORT);
    struct ibv_mr *mr = prepare_to_talk(id);

    REQUIRE(!rdma_connect(id, NULL));
    expect_event(RDMA_CM_EVENT_ESTABLISHED);
    for (int i = 0; i < LAST_WORDS; i++)
        REQUIRE(!rdma_post_send(id, NULL, mr->addr, mr->length, mr, 0));
    expect_event(RDMA_CM_EVENT_DISCONNECTED);
    REQUIRE(!rdma_disconnect(id));
    expect_successes(id->send_cq);
    rdma_destroy_qp(id);
    REQUIRE(!rdma_destroy_id(id));
}

static void acks_come_before_the_disconnect(void)
{
    listen_on(PORT);

    bool is_child = fork() == 0;

    if (is_child)
        channel = rdma_create_event_channel();
    for (int round = 0; round < PARTINGS; round++)
        (is_child ? speak : hear_and_leave)();
    expect_children_to_succeed();
}

/* Until the result is closed, the kernel lets this process send no descriptor, and so meet nobody.
 */
static int congest(void)
{
    enum { LIMIT = 48 };
    _Alignas(struct cmsghdr) char control[CMSG_SPACE(sizeof(int))] = {0};
    struct msghdr message = {.msg_iov = &(struct iovec){"", 1},
                             .msg_iovlen = 1,
                             .msg_control = control,
                             .msg_controllen = sizeof(control)};
    int pair[2];

    *CMSG_FIRSTHDR(&message) = (struct cmsghdr){
        .cmsg_len = CMSG_LEN(sizeof(int)), .cmsg_level = SOL_SOCKET, .cmsg_type = SCM_RIGHTS};
    REQUIRE(!socketpair(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK, 0, pair));
    for (int i = 0; i < LIMIT + 2; i++) /* standard input, each time */
        REQUIRE(sendmsg(pair[0], &message, 0) == 1);
    REQUIRE(!setrlimit(RLIMIT_NOFILE, &(struct rlimit){LIMIT, LIMIT}));
    REQUIRE(sendmsg(pair[0], &message, 0) < 0 && errno == ETOOMANYREFS);
    return pair[1];
}

static void request_waits_out_congestion(void)
{
    listen_on(PORT);

    struct rdma_cm_id *client = aim_at(PORT);
    int jam = congest();

    REQUIRE(!rdma_connect(client, &(struct rdma_conn_param){.qp_num = 2}));
    REQUIRE(poll(&(struct pollfd){channel->fd, POLLIN, 0}, 1, 50) == 0 && !close(jam));
    finish_connecting(client, expect_event(RDMA_CM_EVENT_CONNECT_REQUEST).id, 3);
}

static union ibv_gid group(unsigned number)
{
    return (union ibv_gid){{[10] = 0xff, 0xff, 239, 1, number >> 8, number}};
}

static void multicast_waits_out_congestion(void)
{
    struct end end;

    open_end(&end, IBV_QPT_UD, false);
    REQUIRE(!join(&end, (struct card){.gid = group(1)}) && !post_receive(&end, 64));
    REQUIRE(!ibv_attach_mcast(end.qp, &end.peer.gid, 0));

    struct request request = make_request(&end, IBV_WR_SEND, 8);
    int jam = congest();

    request.wr.wr.ud.ah = ibv_create_ah(end.pd, &end.attr.ah_attr);
    request.wr.wr.ud.remote_qpn = 0xffffff;
    request.wr.wr.ud.remote_qkey = QKEY;
    REQUIRE(!post(&end, request) && !close(jam));
    alarm(30);
    for (int i = 0; i < 2; i++)
        REQUIRE(await_completion(&end).status == IBV_WC_SUCCESS);
}

/* On InfiniBand a program may bring its own path record: here one that was resolved for another id.
 */
static void own_path(void)
{
    struct ibv_path_data data = {
        IBV_PATH_FLAG_GMP | IBV_PATH_FLAG_PRIMARY | IBV_PATH_FLAG_BIDIRECTIONAL, 0, {0}};
    struct rdma_cm_id *ids[2];

    listen_on(PORT);
    for (int i = 0; i < 2; i++) {
        REQUIRE(!rdma_resolve_addr(ids[i] = new_id(RDMA_PS_TCP), NULL, address("127.0.0.1", PORT),
                                   5000));
        expect_event(RDMA_CM_EVENT_ADDR_RESOLVED);
    }
    REQUIRE(!rdma_resolve_route(ids[0], 5000));
    expect_event(RDMA_CM_EVENT_ROUTE_RESOLVED);

    const struct ibv_sa_path_rec *found = ids[0]->route.path_rec;

    data.path = (struct ibv_path_record){.dgid = found->dgid,
                                         .sgid = found->sgid,
                                         .dlid = found->dlid,
                                         .slid = found->slid,
                                         .reversible_numpath = IBV_PATH_RECORD_REVERSIBLE,
                                         .pkey = found->pkey,
                                         .qosclass_sl = htons(5),
                                         .mtu = IBV_MTU_512,
                                         .packetlifetime = 14};
    REQUIRE(!rdma_set_option(ids[1], RDMA_OPTION_IB, RDMA_OPTION_IB_PATH, &data, sizeof(data)));
    expect_event(RDMA_CM_EVENT_ROUTE_RESOLVED);
    REQUIRE(!rdma_connect(ids[1], &(struct rdma_conn_param){.qp_num = 0x123}));
    found = expect_event(RDMA_CM_EVENT_CONNECT_REQUEST).id->route.path_rec;
    REQUIRE(found->sl == 5 && found->mtu == IBV_MTU_512);
}

/* These calls are newer than many systems' headers. */
static void resolve_addrinfo(void)
{
    int (*resolve)(struct rdma_cm_id *, const char *, const char *, const struct rdma_addrinfo *) =
        dlsym(RTLD_DEFAULT, "rdma_resolve_addrinfo");
    int (*query)(struct rdma_cm_id *, struct rdma_addrinfo **) =
        dlsym(RTLD_DEFAULT, "rdma_query_addrinfo");
    int (*write_event)(struct rdma_cm_id *, int, int, uint64_t) =
        dlsym(RTLD_DEFAULT, "rdma_write_cm_event");
    struct rdma_cm_id *id = new_id(RDMA_PS_TCP);
    struct rdma_addrinfo *info;
    uint64_t argument;

    REQUIRE(resolve && query && write_event && !resolve(id, "127.0.0.1", "7471", NULL));
    REQUIRE(expect_event(ADDRINFO_RESOLVED).status == 0 && !query(id, &info));
    REQUIRE(memcmp(info->ai_dst_addr, address("127.0.0.1", PORT), sizeof(struct sockaddr_in)) == 0);
    REQUIRE(!write_event(id, USER_EVENT, -5, 0x123456789abc));

    struct rdma_cm_event event = expect_event(USER_EVENT);

    memcpy(&argument, &event.param, sizeof(argument));
    REQUIRE(event.id == id && event.status == -5 && argument == 0x123456789abc);
}

static unsigned count;
static struct rdma_cm_id **ids;

static void destroy_ids(unsigned number)
{
    while (number--)
        REQUIRE(!rdma_destroy_id(ids[number]));
}

static void many_listeners(void)
{
    for (unsigned i = 0; i < count; i++)
        ids[i] = listen_on(1 + i);
    destroy_ids(count);
}

/* A port space has fewer than 30,000 ports to pick from. The events are never taken. */
static void many_binds(void)
{
    for (unsigned i = 0; i < count; i++) {
        ids[i] = new_id(i % 2 ? RDMA_PS_TCP : RDMA_PS_UDP);
        REQUIRE(!rdma_resolve_addr(ids[i], NULL, address("127.0.0.1", PORT), 1000));
    }
    destroy_ids(count);
}

static void many_sharers(void)
{
    for (unsigned i = 0; i < count; i++) {
        ids[i] = new_id(RDMA_PS_TCP);
        REQUIRE(!rdma_set_option(ids[i], RDMA_OPTION_ID, RDMA_OPTION_ID_REUSEADDR, &(int){1}, 4));
        REQUIRE(!rdma_bind_addr(ids[i], address("0.0.0.0", PORT)));
    }
    destroy_ids(count);
}

/* Each has two ids. */
static void many_connections(void)
{
    struct rdma_cm_id *listener = listen_on(PORT);

    for (unsigned i = 0; i + 1 < count; i += 2) {
        ids[i] = aim_at(PORT);
        ids[i + 1] = start_connecting(ids[i], 2 + i);
        finish_connecting(ids[i], ids[i + 1], 3 + i);
    }
    destroy_ids(count);
    REQUIRE(!rdma_destroy_id(listener));
}

/* As many as the device allows. */
static void many_groups(void)
{
    struct ibv_device_attr limits;
    struct end end;

    open_end(&end, IBV_QPT_UD, false);
    REQUIRE(!ibv_query_device(end.context, &limits));
    for (int pass = 0; pass < 2; pass++) {
        for (unsigned i = 0; i < count && i < (unsigned)limits.max_mcast_grp; i++) {
            union ibv_gid gid = group(i);

            REQUIRE(!(pass ? ibv_detach_mcast : ibv_attach_mcast)(end.qp, &gid, 0));
        }
    }
}

static void many_address_handles(void)
{
    struct end end;

    open_end(&end, IBV_QPT_UD, false);
    end.attr.ah_attr.grh.dgid = end.card.gid;
    for (unsigned i = 0; i < count; i++)
        REQUIRE((ids[i] = (void *)ibv_create_ah(end.pd, &end.attr.ah_attr)));
    for (unsigned i = 0; i < count; i++)
        REQUIRE(!ibv_destroy_ah((void *)ids[i]));
}

/* The cases of many things take their number from COUNT, and print their CPU seconds. */
int main(int argc, char **argv)
{
    static const struct named_case cases[] = {
        {"bind_each", bind_each},
        {"accept_what_is_offered", accept_what_is_offered},
        {"unanswered_disconnect", unanswered_disconnect},
        {"destructor_of_a_library", destructor_of_a_library},
        {"events_without_memory", events_without_memory},
        {"ports_of_the_dead", ports_of_the_dead},
        {"racing_binds", racing_binds},
        {"acks_come_before_the_disconnect", acks_come_before_the_disconnect},
        {"request_waits_out_congestion", request_waits_out_congestion},
        {"multicast_waits_out_congestion", multicast_waits_out_congestion},
        {"own_path", own_path},
        {"resolve_addrinfo", resolve_addrinfo},
        {"many_listeners", many_listeners},
        {"many_binds", many_binds},
        {"many_sharers", many_sharers},
        {"many_connections", many_connections},
        {"many_groups", many_groups},
        {"many_address_handles", many_address_handles},
        {0},
    };

    count = strtol(getenv("COUNT") ?: "0", NULL, 10);
    REQUIRE((ids = calloc(count + 1, sizeof(void *))) && (channel = rdma_create_event_channel()));

    clock_t start = clock();

    run_named_case(argc, argv, cases);
    if (count)
        printf("%.4f\n", (double)(clock() - start) / CLOCKS_PER_SEC);
    return 0;
}
