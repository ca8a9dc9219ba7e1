/*
 * Forks with live regions and QPs. Each child ends in a different way, and the parent works on.
 * Given a count, that many processes instead fork as soon as their adapter has started.
 */
#include "loopback.h"

#include <poll.h>
#include <sys/wait.h>
#include <unistd.h>

enum { PATIENCE = 60 };

static struct ibv_pd *pd;
static struct loopback parent;

static void exec_a_program(void)
{
    execlp("true", "true", NULL);
    exit(1);
}

static void overwrite_the_region(void)
{
    REQUIRE(memcmp(parent.mr->addr, loopback_target(&parent), LOOPBACK_SIZE) == 0);
    memset(loopback_target(&parent), 0, LOOPBACK_SIZE);
}

static void destroy_everything(void)
{
    loopback_close(&parent);
    close_pd(pd);
}

static void work_on_the_inherited_pd(void)
{
    struct loopback own = loopback_open(pd);

    loopback_check(&own, 100);
    /* This raises an asynchronous event, which must be the child's alone. */
    REQUIRE(loopback_write(&own, 101, loopback_target(&own), ~own.mr->rkey) != IBV_WC_SUCCESS);
    REQUIRE(poll(&(struct pollfd){pd->context->async_fd, POLLIN, 0}, 1, -1) == 1);
}

static void work_on_a_new_context(void)
{
    struct ibv_pd *own_pd = open_pd();
    struct loopback own = loopback_open(own_pd);

    loopback_check(&own, 102);
    loopback_close(&own);
    close_pd(own_pd);
}

static void run_in_child(void (*work)(void))
{
    int status;
    pid_t child = fork();

    REQUIRE(child >= 0);
    if (child == 0) {
        alarm(PATIENCE);
        work();
        _exit(0);
    }
    REQUIRE(waitpid(child, &status, 0) == child && status == 0);
}

/* A thread of ours that was still starting would leave ASan's allocator locked in the child. */
static void fork_as_the_adapter_starts(void)
{
    parent = loopback_open(open_pd());
    run_in_child(work_on_a_new_context);
}

int main(int argc, char **argv)
{
    void (*const children[])(void) = {exec_a_program, overwrite_the_region, destroy_everything,
                                      work_on_the_inherited_pd, work_on_a_new_context};

    if (argc > 1) {
        for (long rounds = strtol(argv[1], NULL, 10); rounds > 0; rounds--)
            run_in_child(fork_as_the_adapter_starts);
        return 0;
    }
    pd = open_pd();
    parent = loopback_open(pd);
    loopback_check(&parent, 0);
    for (unsigned i = 0; i < sizeof(children) / sizeof(children[0]); i++) {
        run_in_child(children[i]);
        REQUIRE(memcmp(parent.mr->addr, loopback_target(&parent), LOOPBACK_SIZE) == 0);
        REQUIRE(poll(&(struct pollfd){pd->context->async_fd, POLLIN, 0}, 1, 0) == 0);
        loopback_check(&parent, i + 1);
    }
    destroy_everything();
    return 0;
}
