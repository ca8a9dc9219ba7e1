/*
 * A requester that obeys the words on its input, one line of output each, and a responder in a
 * child process. `send`, `write` and `read` move 64 KiB and verify it; `atomic` adds one. PEER_NODE
 * puts the responder on another node.
 */
#include "base/errno_names.h"
#include "rig.h"

#include <signal.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/wait.h>

static struct end end;
static int line; /* to the other process */

static void tell(const void *data, ssize_t size)
{
    REQUIRE(write(line, data, size) == size);
}

static bool hear(void *data, ssize_t size)
{
    return recv(line, data, size, MSG_WAITALL) == size;
}

static void meet(void)
{
    struct card peer;
    char ready = 0;

    open_end(&end, IBV_QPT_RC, true);
    end.attr.timeout = strtol(getenv("TIMEOUT") ?: "12", NULL, 10);
    tell(&end.card, sizeof(end.card));
    REQUIRE(hear(&peer, sizeof(peer)) && !join(&end, peer));
    tell(&ready, 1);
    REQUIRE(hear(&ready, 1));
}

static void fill(uint8_t round)
{
    for (size_t i = 0; i < BUFFER_SIZE; i++)
        end.buffer[i] = i % 251 + round;
}

static bool is_filled(uint8_t round)
{
    for (size_t i = 0; i < BUFFER_SIZE; i++)
        if (end.buffer[i] != (uint8_t)(i % 251 + round))
            return false;
    return true;
}

enum order { FILL, RECEIVE, CHECK };

static bool ask(enum order order, uint8_t round)
{
    bool answer;

    tell((uint8_t[]){order, round}, 2);
    return hear(&answer, 1) && answer;
}

static void respond(void)
{
    for (uint8_t order[2]; hear(order, 2);) {
        struct ibv_wc wc;

        ibv_poll_cq(end.cq, 1, &wc);
        if (order[0] == FILL)
            fill(order[1]);
        tell(&(bool){order[0] == RECEIVE ? !post_receive(&end, BUFFER_SIZE) : is_filled(order[1])},
             1);
    }
}

static const char *run(enum ibv_wr_opcode opcode, uint32_t length)
{
    struct request request = make_request(&end, opcode, length);

    if (opcode == IBV_WR_ATOMIC_FETCH_AND_ADD)
        request.wr.wr.atomic.compare_add = 1;

    int error = post(&end, request);

    return error ? errno_symbol(error) : ibv_wc_status_str(await_completion(&end).status);
}

static const char *move(enum ibv_wr_opcode opcode)
{
    static uint8_t round;
    bool is_read = opcode == IBV_WR_RDMA_READ;

    round++;
    if (is_read)
        ask(FILL, round);
    else
        fill(round);
    if (opcode == IBV_WR_SEND)
        ask(RECEIVE, 0);

    const char *status = run(opcode, BUFFER_SIZE);

    if (strcmp(status, "success") != 0)
        return status;
    return (is_read ? is_filled(round) : ask(CHECK, round)) ? status : "wrong data";
}

/* An atomic that was executed twice shows in the next one's result. */
static const char *add_twice(void)
{
    uint64_t before, after;

    run(IBV_WR_ATOMIC_FETCH_AND_ADD, 8);
    memcpy(&before, end.buffer, 8);

    const char *status = run(IBV_WR_ATOMIC_FETCH_AND_ADD, 8);

    memcpy(&after, end.buffer, 8);
    return after == before + 1 ? status : "wrong data";
}

static const char *await_event(void)
{
    struct ibv_async_event event;

    REQUIRE(!ibv_get_async_event(end.context, &event));
    ibv_ack_async_event(&event);
    return ibv_event_type_str(event.event_type);
}

static const char *obey(const char *word)
{
    if (strcmp(word, "send") == 0)
        return move(IBV_WR_SEND);
    if (strcmp(word, "small") == 0) /* a SEND of one packet, which the engine predicts */
        return ask(RECEIVE, 0) ? run(IBV_WR_SEND, 8) : "refused";
    if (strcmp(word, "write") == 0)
        return move(IBV_WR_RDMA_WRITE);
    if (strcmp(word, "read") == 0)
        return move(IBV_WR_RDMA_READ);
    if (strcmp(word, "atomic") == 0)
        return add_twice();
    if (strcmp(word, "event") == 0)
        return await_event();
    if (strcmp(word, "post") == 0) /* a SEND that finds no receive */
        return post(&end, make_request(&end, IBV_WR_SEND, 8)) ? "refused" : "posted";
    REQUIRE(strcmp(word, "receive") == 0);
    return post_receive(&end, 8) ? "refused" : "posted";
}

int main(void)
{
    int ends[2];
    char word[16];

    REQUIRE(!socketpair(AF_UNIX, SOCK_STREAM, 0, ends));

    pid_t child = fork();

    line = ends[!child];
    close(ends[!!child]);

    const char *peer_node = getenv("PEER_NODE");

    if (!child && peer_node)
        setenv("SOFTHCA_NODE", peer_node, 1);
    meet();
    if (child) {
        setlinebuf(stdout);
        printf("%d %u %u %u\n", child, end.card.qpn, end.peer.qpn, end.mr->lkey);
        while (scanf("%15s", word) == 1)
            puts(obey(word));
        close(line);
        wait(NULL);
    } else {
        respond();
    }
    close_end(&end);
    return 0;
}
