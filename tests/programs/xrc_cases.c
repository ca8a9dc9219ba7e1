/* xrc_cases CASE: an XRC receive QP lives as long as any process has it open. */
#include "cases.h"
#include "duo.h"

#include <fcntl.h>
#include <poll.h>
#include <pthread.h>
#include <stdatomic.h>

static int domain_file;
static struct end end, sender;
static struct ibv_xrcd *domain;
static bool stays_a_stranger; /* the creator connects its QP to nobody, and so meets nobody */
static uint32_t number;       /* of the receive QP */

static void open_domain(void)
{
    struct ibv_xrcd_init_attr request = {IBV_XRCD_INIT_ATTR_FD | IBV_XRCD_INIT_ATTR_OFLAGS,
                                         domain_file, O_CREAT};

    open_end(&end, IBV_QPT_RC, false);
    REQUIRE((domain = ibv_open_xrcd(end.context, &request)));
}

static struct ibv_qp *open_handle(void)
{
    return ibv_open_qp(end.context,
                       &(struct ibv_qp_open_attr){IBV_QP_OPEN_ATTR_NUM | IBV_QP_OPEN_ATTR_XRCD |
                                                      IBV_QP_OPEN_ATTR_TYPE,
                                                  number, domain, NULL, IBV_QPT_XRC_RECV});
}

static void hold_until_told(int line, struct ibv_qp *handle)
{
    REQUIRE(handle);
    in_step(line);
    REQUIRE(!ibv_destroy_qp(handle));
    in_step(line);
}

static void create(int line)
{
    struct card peer;

    open_domain();
    end.qp = ibv_create_qp_ex(end.context,
                              &(struct ibv_qp_init_attr_ex){.qp_type = IBV_QPT_XRC_RECV,
                                                            .comp_mask = IBV_QP_INIT_ATTR_XRCD,
                                                            .xrcd = domain});
    REQUIRE(end.qp);
    to_init(&end);
    hear(line, &peer, sizeof(peer));
    end.attr.dest_qp_num = peer.qpn;
    end.attr.ah_attr.grh.dgid = peer.gid;
    REQUIRE(stays_a_stranger ||
            !move_to(&end, IBV_QPS_RTR,
                     IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN |
                         IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER));
    tell(line, &end.qp->qp_num, sizeof(number));
    hold_until_told(line, end.qp);
}

static void open_too(int line)
{
    open_domain();
    hold_until_told(line, open_handle());
}

static struct child start(void (*body)(int line))
{
    struct child child = spawn(body);

    await(child.line);
    return child;
}

/* This process has the SRQ and the sender; the child makes the receive QP. */
static struct child start_creator(void)
{
    REQUIRE((domain_file = memfd_create("domain", 0)) >= 0);

    struct child child = spawn(create);

    open_domain();
    end.srq = ibv_create_srq_ex(
        end.context,
        &(struct ibv_srq_init_attr_ex){.attr = {.max_wr = QUEUE_DEPTH, .max_sge = 1},
                                       .comp_mask = IBV_SRQ_INIT_ATTR_TYPE | IBV_SRQ_INIT_ATTR_PD |
                                                    IBV_SRQ_INIT_ATTR_XRCD | IBV_SRQ_INIT_ATTR_CQ,
                                       .srq_type = IBV_SRQT_XRC,
                                       .pd = end.pd,
                                       .xrcd = domain,
                                       .cq = end.cq});
    open_end(&sender, IBV_QPT_RC, false);
    sender.qp = ibv_create_qp_ex(
        sender.context, &(struct ibv_qp_init_attr_ex){.send_cq = sender.cq,
                                                      .cap = {.max_send_wr = 1, .max_send_sge = 1},
                                                      .qp_type = IBV_QPT_XRC_SEND,
                                                      .comp_mask = IBV_QP_INIT_ATTR_PD,
                                                      .pd = sender.pd});
    REQUIRE(end.srq && sender.qp);
    sender.card.qpn = sender.qp->qp_num;
    tell(child.line, &sender.card, sizeof(sender.card));
    hear(child.line, &number, sizeof(number));
    await(child.line);
    return child;
}

static void connect_sender(void)
{
    sender.attr.dest_qp_num = number;
    sender.attr.ah_attr.grh.dgid = sender.card.gid;
    sender.attr.timeout = 15;
    to_init(&sender);
    REQUIRE(!move_to(&sender, IBV_QPS_RTR,
                     IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN));
    REQUIRE(!move_to(&sender, IBV_QPS_RTS,
                     IBV_QP_SQ_PSN | IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY |
                         IBV_QP_MAX_QP_RD_ATOMIC));
}

static enum ibv_wc_status send_to_srq(uint32_t srq_number)
{
    struct request request = make_request(&sender, IBV_WR_SEND, BUFFER_SIZE);

    request.wr.qp_type.xrc.remote_srqn = srq_number;
    REQUIRE(!post(&sender, request));
    return await_completion(&sender).status;
}

static uint32_t srq_number(void)
{
    uint32_t found;

    REQUIRE(!ibv_get_srq_num(end.srq, &found));
    return found;
}

static void transfer(void)
{
    static uint8_t value;

    memset(sender.buffer, ++value, BUFFER_SIZE);
    REQUIRE(!post_receive(&end, BUFFER_SIZE) && send_to_srq(srq_number()) == IBV_WC_SUCCESS);
    expect_success(&end);
    REQUIRE(is_all(end.buffer, BUFFER_SIZE, value));
}

static void expect_its_end(void)
{
    REQUIRE(!open_handle() && errno == EINVAL && !post_receive(&end, BUFFER_SIZE));
    REQUIRE(send_to_srq(srq_number()) == IBV_WC_RETRY_EXC_ERR);
}

static void outlives_the_handle(void)
{
    struct child creator = start_creator();
    struct ibv_qp *handle = open_handle();

    REQUIRE(handle);
    connect_sender();
    transfer();
    in_step(creator.line);
    transfer();
    REQUIRE(!ibv_destroy_qp(handle));
    expect_its_end();
    wake(creator.line);
    reap(creator);
}

static void outlives_the_process(void)
{
    struct child creator = start_creator();
    struct ibv_qp *handle = open_handle();
    struct ibv_qp_attr attr;

    REQUIRE(handle);
    connect_sender();
    transfer();
    kill_and_reap(creator);
    REQUIRE(!ibv_query_qp(handle, &attr, IBV_QP_STATE, &(struct ibv_qp_init_attr){0}));
    REQUIRE(attr.qp_state == IBV_QPS_RTR && attr.dest_qp_num == sender.qp->qp_num);
    transfer();
    REQUIRE(!ibv_destroy_qp(handle));
    expect_its_end();
}

/* The SRQ's process has no handle, and the QP passes from one holder to the next. */
static void passes_on_twice(void)
{
    struct child creator = start_creator(), first = start(open_too), second = start(open_too);

    connect_sender();
    transfer();
    stop(second);
    kill_and_reap(creator);
    transfer();
    resume(second);

    struct child third = start(open_too);

    kill_and_reap(second);
    kill_and_reap(first);
    transfer();
    in_step(third.line);
    expect_its_end();
    kill_and_reap(third);
}

static void ends_with_the_last_holder(void)
{
    struct child creator = start_creator(), holder = start(open_too);

    connect_sender();
    in_step(creator.line);
    transfer();
    kill_and_reap(holder);
    REQUIRE(!open_handle() && errno == EINVAL);
    kill_and_reap(creator);
}

static void events_reach_every_handle(void)
{
    struct child creator = start_creator();
    struct ibv_qp *handle = open_handle();
    struct ibv_async_event event = {0};

    connect_sender();
    REQUIRE(handle && send_to_srq(number /* which is no SRQ's */) == IBV_WC_REM_INV_REQ_ERR);
    while (event.event_type != IBV_EVENT_QP_REQ_ERR) {
        REQUIRE(!ibv_get_async_event(end.context, &event) && event.element.qp == handle);
        ibv_ack_async_event(&event);
    }
    kill_and_reap(creator);
}

static void opened_while_stopped(void)
{
    stays_a_stranger = true;

    struct child creator = start_creator();

    stop(creator);
    REQUIRE(open_handle());
    kill_and_reap(creator);
}

static atomic_bool has_opened;

static void *open_in_thread(void *unused)
{
    REQUIRE(open_handle());
    has_opened = true;
    return unused;
}

/* Without a way into the owner's /proc, opening has to wait. Other verbs must not. */
static void waited_for_without_the_lock(void)
{
    pthread_t thread;

    stays_a_stranger = true;
    REQUIRE(!prctl(PR_SET_DUMPABLE, 0));

    struct child creator = start_creator();

    stop(creator);
    REQUIRE(!pthread_create(&thread, NULL, open_in_thread, NULL));
    for (int i = 0; i < 5; i++)
        spin(&end);
    REQUIRE(!has_opened);
    resume(creator);
    REQUIRE(!pthread_join(thread, NULL) && has_opened);
    kill_and_reap(creator);
}

int main(int argc, char **argv)
{
    static const struct named_case cases[] = {
        CASE(outlives_the_handle),
        CASE(outlives_the_process),
        CASE(passes_on_twice),
        CASE(ends_with_the_last_holder),
        CASE(events_reach_every_handle),
        CASE(opened_while_stopped),
        CASE(waited_for_without_the_lock),
        {0},
    };

    run_named_case(argc, argv, cases);
    return 0;
}
