/* Sends to a group that QPs are attached to, but that no port has joined at the administrator. */
#include "rig.h"

#include <sys/wait.h>

enum { MLID = 0xc123 };

static const union ibv_gid group = {.raw = {0xff, 0x12, [15] = 9}};
static struct end end;

static void attach_on(const char *node)
{
    setenv("SOFTHCA_NODE", node, 1);
    open_end(&end, IBV_QPT_UD, false);
    REQUIRE(!join(&end, end.card) && !ibv_attach_mcast(end.qp, &group, MLID));
    REQUIRE(!post_receive(&end, 128));
}

/* Detaching takes in all that has been sent. */
static int count_receives(void)
{
    struct ibv_wc wc;
    int count = 0;

    REQUIRE(!ibv_detach_mcast(end.qp, &group, MLID));
    while (ibv_poll_cq(end.cq, 1, &wc) == 1)
        count += wc.opcode == IBV_WC_RECV;
    return count;
}

int main(void)
{
    int is_attached[2], has_sent[2];
    char token = 0;

    setlinebuf(stdout);
    REQUIRE(!pipe(is_attached) && !pipe(has_sent));
    if (!fork()) {
        attach_on("b");
        REQUIRE(write(is_attached[1], &token, 1) == 1 && read(has_sent[0], &token, 1) == 1);
        printf("other node: %d\n", count_receives());
        return 0;
    }
    attach_on("a");
    REQUIRE(read(is_attached[0], &token, 1) == 1);

    struct request request = make_request(&end, IBV_WR_SEND, 8);
    struct ibv_ah_attr address = {.grh.dgid = group, .dlid = MLID, .is_global = 1, .port_num = 1};

    request.wr.wr.ud.ah = ibv_create_ah(end.pd, &address);
    request.wr.wr.ud.remote_qpn = 0xffffff;
    request.wr.wr.ud.remote_qkey = QKEY;
    REQUIRE(!post(&end, request));
    for (int seen = 0; seen < 2; seen++)
        if (await_completion(&end).opcode == IBV_WC_RECV)
            puts("same node: 1");
    REQUIRE(write(has_sent[1], &token, 1) == 1);
    wait(NULL);
    return 0;
}
