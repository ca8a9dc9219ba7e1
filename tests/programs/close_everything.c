/*
 * close_everything WAY WHEN TRAP: a subject closes every descriptor in one WAY, and puts a TRAP (a
 * file or a socket) on the freed numbers. Then it takes traffic and events, forks, and destroys its
 * objects. The trap must stay as it was. The first process is the subject's peer.
 */
#include "base/portable.h"
#include "rig.h"

#include <fcntl.h>
#include <stdatomic.h>
#include <string.h>
#include <sys/file.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <sys/un.h>
#include <sys/wait.h>

enum { LIMIT = 256, LOW_NUMBERS = 64, SPARE = 16 }; /* of descriptors */
enum { MESSAGES = 20, NEWCOMERS = 100, PATIENCE = 100 };
enum side { SUBJECT, PEER };

static const char bait[] = "a text of the program's own";

/* All that the two processes share, since no pipe would stay open. */
static struct {
    struct card cards[2];
    atomic_int steps[2];
    char complaint[256];
} * board;

static enum side side;
static struct end end;
static const char *way, *when;
static bool is_socket, is_trap[LIMIT];
static int trap;
static ino_t trap_inode;

static bool is(const char *word, const char *other)
{
    return strcmp(word, other) == 0;
}

static bool is_open(int fd)
{
    return fcntl(fd, F_GETFD) >= 0;
}

static void pass_on_complaint(void)
{
    if (*board->complaint)
        fprintf(stderr, "the subject: %s", board->complaint);
}

static void meet(void)
{
    int step = ++board->steps[side];

    while (board->steps[!side] < step) {
        REQUIRE(!*board->complaint);
        usleep(100);
    }
}

static void connect_ends(void)
{
    open_end(&end, IBV_QPT_RC, false);
    board->cards[side] = end.card;
    meet();
    REQUIRE(!join(&end, board->cards[!side]));
    meet();
}

static void take_messages(void)
{
    for (int i = 0; i < MESSAGES; i++) {
        struct ibv_cq *cq;
        void *context;

        REQUIRE(!post_receive(&end, 8) && !ibv_req_notify_cq(end.cq, 0));
        meet();
        REQUIRE(!ibv_get_cq_event(end.channel, &cq, &context));
        ibv_ack_cq_events(cq, 1);
        REQUIRE(await_completion(&end).status == IBV_WC_SUCCESS);
    }
}

static void send_messages(void)
{
    for (int i = 0; i < MESSAGES; i++) {
        meet();
        REQUIRE(!post(&end, make_request(&end, IBV_WR_SEND, 8)));
        REQUIRE(await_completion(&end).status == IBV_WC_SUCCESS);
    }
}

static int open_trap(void)
{
    struct sockaddr_un address = {.sun_family = AF_UNIX};
    socklen_t size = sizeof(address);
    struct stat status;
    int fd = is_socket ? socket(AF_UNIX, SOCK_DGRAM | SOCK_NONBLOCK, 0)
                       : open(getenv("HOME") ?: ".", O_RDWR | O_TMPFILE, 0600);

    REQUIRE(fd >= 0 && !fstat(fd, &status));
    if (is_socket) {
        REQUIRE(!bind(fd, (struct sockaddr *)&address, sizeof(address.sun_family)));
        REQUIRE(!getsockname(fd, (struct sockaddr *)&address, &size));
        REQUIRE(!connect(fd, (struct sockaddr *)&address, size));
    }
    REQUIRE(write(fd, bait, sizeof(bait)) == sizeof(bait));
    REQUIRE(is_socket || lseek(fd, 0, SEEK_SET) == 0);
    trap_inode = status.st_ino;
    return fd;
}

static void expect_traps_in_place(void)
{
    struct stat status;

    for (int fd = 0; fd < LIMIT; fd++)
        REQUIRE(!is_trap[fd] || (!fstat(fd, &status) && status.st_ino == trap_inode));
}

static void expect_trap_untouched(void)
{
    struct flock lock = {.l_type = F_WRLCK};
    char text[2 * sizeof(bait)];

    expect_traps_in_place();
    REQUIRE(read(trap, text, sizeof(text)) == sizeof(bait) && is(text, bait));
    REQUIRE(read(trap, text, sizeof(text)) <= 0);
    REQUIRE(is_socket || (!fcntl(trap, F_OFD_GETLK, &lock) && lock.l_type == F_UNLCK));
}

/* Standard error is left out, since a program that replaces it wants our messages there. */
static void replace_everything(int count)
{
    trap = open_trap();
    for (int fd = STDERR_FILENO + 1; fd < count; fd++) {
        int result = fd == trap ? fd : is(way, "dup2") ? dup2(trap, fd) : dup3(trap, fd, 0);

        is_trap[fd] = result == fd;
        REQUIRE(is_trap[fd] || (errno == EBADF && fd >= LOW_NUMBERS && is_open(fd)));
    }
}

static void close_everything(void)
{
    if (is(way, "close_range"))
        REQUIRE(!close_range(0, ~0U, 0));
    if (is(way, "closefrom"))
        closefrom(0);
    for (int fd = 0; is(way, "close") && fd < LIMIT; fd++)
        close(fd);
    for (int fd = 0; is(way, "syscall") && fd < LIMIT; fd++)
        syscall(SYS_close, fd);
    for (int fd = 0; fd < LOW_NUMBERS; fd++)
        REQUIRE(!is_open(fd) || is(when, "meanwhile") /* the adapter may be opening one */);
}

static void set_traps(int count)
{
    memset(is_trap, 0, sizeof(is_trap));
    if (is(way, "dup2") || is(way, "dup3")) {
        replace_everything(count);
        return;
    }
    close_everything();
    trap = open_trap();
    for (int fd = trap; fd >= 0 && fd < count; fd = dup(trap))
        is_trap[fd] = true;
}

static void expect_success_of_child(void)
{
    int status;

    REQUIRE(wait(&status) > 0 && status == 0);
}

/* A line in the log, an asynchronous event and a completion event, none of them taken. */
static void cause_trouble(void)
{
    struct request request = make_request(&end, IBV_WR_SEND, 8);

    request.sge.lkey ^= 1;
    REQUIRE(!ibv_resize_cq(end.cq, 1) && !ibv_req_notify_cq(end.cq, 0));
    REQUIRE(!post(&end, request) && !post(&end, request)); /* the second overruns the CQ */
    while (end.attr.qp_state != IBV_QPS_ERR)
        REQUIRE(!ibv_query_qp(end.qp, &end.attr, IBV_QP_STATE, &(struct ibv_qp_init_attr){0}));
}

static void be_subject(void)
{
    struct end inherited = {0};

    if (is(when, "daemon")) {
        open_end(&inherited, IBV_QPT_RC, false);
        REQUIRE(!daemon(0, 0));
        alarm(PATIENCE);
    }
    if (!is(when, "after"))
        set_traps(LOW_NUMBERS);
    connect_ends();
    take_messages();
    if (is(when, "after"))
        set_traps(is(way, "syscall") ? LOW_NUMBERS : LIMIT - SPARE);
    if (is(way, "syscall") && is(when, "after"))
        meet(); /* the adapter is lost */
    else
        take_messages();
    meet();
    cause_trouble();
    if (fork() == 0) {
        close_end(&end);
        expect_traps_in_place();
        _exit(0);
    }
    expect_success_of_child();
    close_end(&end);
    if (is(when, "daemon"))
        close_end(&inherited);
    expect_trap_untouched();
}

static void be_peer(void)
{
    connect_ends();
    send_messages();
    if (is(way, "syscall") && is(when, "after")) {
        meet();
        REQUIRE(!post(&end, make_request(&end, IBV_WR_SEND, 8)));
        REQUIRE(await_completion(&end).status != IBV_WC_SUCCESS);
    } else {
        send_messages();
    }
    meet();
}

/* The adapter's thread accepts each newcomer while the subject is closing and opening. */
static void be_busy_subject(void)
{
    open_end(&end, IBV_QPT_UD, false);
    REQUIRE(!join(&end, end.card));
    board->cards[SUBJECT] = end.card;
    meet();
    for (int count = 0; count < NEWCOMERS; count++) {
        struct ibv_wc wc;

        REQUIRE(!post_receive(&end, 64));
        meet();
        do {
            set_traps(4);
            expect_trap_untouched();
        } while (!ibv_poll_cq(end.cq, 1, &wc));
        REQUIRE(wc.status == IBV_WC_SUCCESS);
    }
}

static void send_newcomers(void)
{
    meet();
    for (int count = 0; count < NEWCOMERS; count++) {
        meet();
        if (fork() == 0) {
            open_end(&end, IBV_QPT_UD, false);
            REQUIRE(!join(&end, board->cards[SUBJECT]));

            struct request request = make_request(&end, IBV_WR_SEND, 8);

            request.wr.wr.ud.ah = ibv_create_ah(end.pd, &end.attr.ah_attr);
            request.wr.wr.ud.remote_qpn = end.peer.qpn;
            request.wr.wr.ud.remote_qkey = QKEY;
            REQUIRE(!post(&end, request) && await_completion(&end).status == IBV_WC_SUCCESS);
            _exit(0);
        }
    }
}

int main(int argc, char **argv)
{
    REQUIRE(argc == 4 && !setrlimit(RLIMIT_NOFILE, &(struct rlimit){LIMIT, LIMIT}));
    way = argv[1];
    when = argv[2];
    is_socket = is(argv[3], "socket");
    board = mmap(NULL, sizeof(*board), PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    REQUIRE(board != MAP_FAILED && !prctl(PR_SET_CHILD_SUBREAPER, 1));
    side = fork() ? PEER : SUBJECT;
    alarm(PATIENCE);
    if (side == SUBJECT) {
#ifdef __GLIBC__ /* musl's stderr is a constant */
        REQUIRE((stderr = fmemopen(board->complaint, sizeof(board->complaint) - 1, "w")));
        setbuf(stderr, NULL);
#endif
        is(when, "meanwhile") ? be_busy_subject() : be_subject();
        meet();
        return 0;
    }
    atexit(pass_on_complaint);
    is(when, "meanwhile") ? send_newcomers() : be_peer();
    meet();
    for (int status; wait(&status) > 0;)
        REQUIRE(status == 0);
    return 0;
}
