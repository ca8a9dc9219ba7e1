/* Address vectors, and what is under way on a path when it ends. Both ends are in this process. */
#include "cases.h"
#include "rig.h"

#include <arpa/inet.h>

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

int main(int argc, char **argv)
{
    static const struct named_case cases[] = {
        {"aim", aim},
        {"reconnect_with_the_same_psn", reconnect_with_the_same_psn},
        {"receiver_leaves_at_once", receiver_leaves_at_once},
        {"write_four_packets", write_four_packets},
        {0},
    };

    run_named_case(argc, argv, cases);
    return 0;
}
