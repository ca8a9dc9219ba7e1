/*
 * card_peer rc|ud: a QP on the host, for a test that drives a card at the other end.
 *
 * It prints its QP's number, and its buffer's address and key. Then it obeys each line of its
 * input, and answers with one line:
 *
 *   connect GID QPN ADDRESS KEY         takes the QP to RTS; for UD, says where datagrams go
 *   lid LID                             before `connect` or `attach`, on InfiniBand
 *   attach GID                          joins a multicast group
 *   fill SEED                           writes a pattern into the buffer
 *   show LENGTH                         prints the start of the buffer in hexadecimal
 *   send|write|read|add|receive LENGTH  posts a request on the start of the buffer
 *   wait                                prints the next completion's status and length
 */
#include "rig.h"

#include <arpa/inet.h>
#include <inttypes.h>
#include <string.h>

static struct end end;
static struct ibv_ah *ah;
static uint16_t other_lid;

static const char *next_word(void)
{
    const char *word = strtok(NULL, " \n");

    REQUIRE(word);
    return word;
}

static uint64_t next_number(void)
{
    return strtoull(next_word(), NULL, 0);
}

static union ibv_gid next_gid(void)
{
    union ibv_gid gid;

    REQUIRE(inet_pton(AF_INET6, next_word(), &gid) == 1);
    return gid;
}

static void connect_qp(void)
{
    struct card peer = {.gid = next_gid(), .lid = other_lid};

    peer.qpn = next_number();
    peer.address = next_number();
    peer.rkey = next_number();
    REQUIRE(!join(&end, peer));
    if (end.qp->qp_type == IBV_QPT_UD)
        REQUIRE((ah = ibv_create_ah(end.pd, &end.attr.ah_attr)));
}

static void post_request(enum ibv_wr_opcode opcode)
{
    struct request request = make_request(&end, opcode, next_number());

    if (opcode == IBV_WR_ATOMIC_FETCH_AND_ADD)
        request.wr.wr.atomic.compare_add = 1;
    if (ah) {
        request.wr.wr.ud.ah = ah;
        request.wr.wr.ud.remote_qpn = end.peer.qpn;
        request.wr.wr.ud.remote_qkey = QKEY;
    }
    REQUIRE(!post(&end, request));
}

static void obey(const char *word)
{
    if (strcmp(word, "connect") == 0) {
        connect_qp();
    } else if (strcmp(word, "lid") == 0) {
        other_lid = next_number();
    } else if (strcmp(word, "attach") == 0) {
        union ibv_gid group = next_gid();

        REQUIRE(!ibv_attach_mcast(end.qp, &group, other_lid));
    } else if (strcmp(word, "fill") == 0) {
        for (size_t i = 0, seed = next_number(); i < BUFFER_SIZE; i++)
            end.buffer[i] = i % 251 + seed;
    } else if (strcmp(word, "show") == 0) {
        for (size_t i = 0, length = next_number(); i < length; i++)
            printf("%02x", end.buffer[i]);
    } else if (strcmp(word, "receive") == 0) {
        REQUIRE(!post_receive(&end, next_number()));
    } else if (strcmp(word, "wait") == 0) {
        struct ibv_wc wc = await_completion(&end);

        printf("%s, %u", ibv_wc_status_str(wc.status), wc.byte_len);
    } else if (strcmp(word, "send") == 0) {
        post_request(IBV_WR_SEND);
    } else if (strcmp(word, "write") == 0) {
        post_request(IBV_WR_RDMA_WRITE);
    } else if (strcmp(word, "read") == 0) {
        post_request(IBV_WR_RDMA_READ);
    } else {
        REQUIRE(strcmp(word, "add") == 0);
        post_request(IBV_WR_ATOMIC_FETCH_AND_ADD);
    }
}

int main(int argc, char **argv)
{
    char line[256];

    REQUIRE(argc == 2);
    setlinebuf(stdout);
    open_end(&end, strcmp(argv[1], "ud") == 0 ? IBV_QPT_UD : IBV_QPT_RC, false);
    end.attr.timeout = strtol(getenv("TIMEOUT") ?: "20", NULL, 10);
    printf("%u %" PRIu64 " %u\n", end.card.qpn, end.card.address, end.card.rkey);
    while (fgets(line, sizeof(line), stdin)) {
        obey(strtok(line, " \n") ?: "");
        putchar('\n');
    }
    return 0;
}
