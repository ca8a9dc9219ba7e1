/* Address vectors, and what is under way on a path when it ends. Both ends are in this process. */
#include "cases.h"
#include "rig.h"

#include <arpa/inet.h>
#include <fcntl.h>
#include <sys/syscall.h>

static struct end a, b;

static void connect_ends(void)
{
    open_end(&a, IBV_QPT_RC, false);
    open_end(&b, IBV_QPT_RC, false);
    a.attr.timeout = b.attr.timeout = strtol(getenv("TIMEOUT") ?: "18", NULL, 10);
    a.attr.retry_cnt = strtol(getenv("RETRIES") ?: "7", NULL, 10);
    REQUIRE(!join(&a, b.card) && !join(&b, a.card));
}

/* Prints what an address handle and a QP make of the GID index and the dgid in the environment. */
static void aim(void)
{
    const char *index = getenv("INDEX"), *dgid = getenv("DGID");
    struct card peer = {.qpn = 0x42};

    open_end(&a, IBV_QPT_RC, false);
    REQUIRE(index && dgid && inet_pton(AF_INET6, dgid, &peer.gid) == 1);
    a.attr.ah_attr.grh.sgid_index = strtol(index, NULL, 10);

    int error = join(&a, peer);

    printf("%d %d\n", error, ibv_create_ah(a.pd, &a.attr.ah_attr) ? 0 : errno);
}

static void send_byte(uint8_t value)
{
    a.buffer[0] = value;
    REQUIRE(!post(&a, make_request(&a, IBV_WR_SEND, 1)));
}

static void restart(struct end *end)
{
    REQUIRE(!move_to(end, IBV_QPS_RESET, 0));
    REQUIRE(!move_to(end, IBV_QPS_INIT, IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS));
}

/* The first message finds no receive, or is held on its way. */
static void reconnect_with_the_same_psn(void)
{
    connect_ends();
    send_byte(1);
    restart(&a);
    restart(&b);
    REQUIRE(!post_receive(&b, 8) && !join(&b, a.card) && !join(&a, b.card));
    send_byte(2);
    REQUIRE(await_completion(&b).status == IBV_WC_SUCCESS && b.buffer[0] == 2);
    REQUIRE(await_completion(&a).status == IBV_WC_SUCCESS);
}

static void receiver_leaves_at_once(void)
{
    connect_ends();
    REQUIRE(!post_receive(&b, 8));
    send_byte(1);
    REQUIRE(await_completion(&b).status == IBV_WC_SUCCESS && !ibv_destroy_qp(b.qp));
    REQUIRE(await_completion(&a).status == IBV_WC_SUCCESS);
}

static void write_four_packets(void)
{
    connect_ends();
    REQUIRE(!post(&a, make_request(&a, IBV_WR_RDMA_WRITE, 4096)));
    puts(ibv_wc_status_str(await_completion(&a).status));
}

/* Every descriptor of the library's becomes the trap, in a way that the library does not see. */
static void work_with_a_trap(int trap)
{
    enum { HIGHEST = 4096 };
    union ibv_gid group = {{[10] = 0xff, 0xff, 239, 1, 2, 3}};
    struct end datagrams;

    open_end(&datagrams, IBV_QPT_UD, false);
    connect_ends();
    REQUIRE(!post(&a, make_request(&a, IBV_WR_RDMA_WRITE, 8)));
    REQUIRE(await_completion(&a).status == IBV_WC_SUCCESS);
    usleep(50000); /* nothing can guard a number that the adapter's thread is just opening */
    for (int fd = trap + 1; fd < HIGHEST; fd++)
        if (fcntl(fd, F_GETFD) >= 0)
            REQUIRE(syscall(SYS_dup3, trap, fd, 0) == fd);
    usleep(50000);
    post(&a, make_request(&a, IBV_WR_RDMA_WRITE, 8));
    ibv_attach_mcast(datagrams.qp, &group, 0);
    for (int round = 0; round < 100; round++)
        ibv_poll_cq(a.cq, 1, &(struct ibv_wc){0});
}

static void file_takes_our_numbers(void)
{
    int trap = open("trap", O_RDWR | O_CREAT | O_TRUNC, 0600);

    work_with_a_trap(trap);
    REQUIRE(lseek(trap, 0, SEEK_END) == 0);
}

/* TCP would take a datagram for any address as more of its stream. */
static void socket_takes_our_numbers(void)
{
    struct sockaddr_in address = {AF_INET, 0, {htonl(INADDR_LOOPBACK)}, {0}};
    int listener = socket(AF_INET, SOCK_STREAM, 0), other = socket(AF_INET, SOCK_STREAM, 0), trap;
    char text[8];

    REQUIRE(!bind(listener, (void *)&address, sizeof(address)) && !listen(listener, 1));
    REQUIRE(!getsockname(listener, (void *)&address, &(socklen_t){sizeof(address)}));
    REQUIRE(!connect(other, (void *)&address, sizeof(address)) && write(other, "bait", 4) == 4);
    REQUIRE((trap = accept4(listener, NULL, NULL, SOCK_NONBLOCK)) > other);
    work_with_a_trap(trap);
    REQUIRE(recv(other, text, sizeof(text), MSG_DONTWAIT) < 0 && errno == EAGAIN);
    REQUIRE(read(trap, text, sizeof(text)) == 4);
}

int main(int argc, char **argv)
{
    static const struct named_case cases[] = {
        {"aim", aim},
        {"reconnect_with_the_same_psn", reconnect_with_the_same_psn},
        {"receiver_leaves_at_once", receiver_leaves_at_once},
        {"write_four_packets", write_four_packets},
        {"file_takes_our_numbers", file_takes_our_numbers},
        {"socket_takes_our_numbers", socket_takes_our_numbers},
        {0},
    };

    run_named_case(argc, argv, cases);
    return 0;
}
