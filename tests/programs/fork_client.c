/* Forks with live regions and QPs. Each child ends in a different way, and the parent works on. */
#include "loopback.h"

#include <poll.h>
#include <sys/wait.h>
#include <unistd.h>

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

int main(void)
{
    void (*const children[])(void) = {exec_a_program, overwrite_the_region, destroy_everything,
                                      work_on_the_inherited_pd, work_on_a_new_context};

    pd = open_pd();
    parent = loopback_open(pd);
    loopback_check(&parent, 0);
    for (unsigned i = 0; i < sizeof(children) / sizeof(children[0]); i++) {
        int status;
        pid_t child = fork();

        REQUIRE(child >= 0);
        if (child == 0) {
            children[i]();
            _exit(0);
        }
        REQUIRE(waitpid(child, &status, 0) == child && status == 0);
        REQUIRE(memcmp(parent.mr->addr, loopback_target(&parent), LOOPBACK_SIZE) == 0);
        REQUIRE(poll(&(struct pollfd){pd->context->async_fd, POLLIN, 0}, 1, 0) == 0);
        loopback_check(&parent, i + 1);
    }
    destroy_everything();
    return 0;
}
