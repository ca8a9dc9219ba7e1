/*
 * few_descriptors SPARE: goes as far towards moving data as SPARE free descriptors allow, and
 * prints where it stopped. With descriptors again, everything must work.
 */
#include "loopback.h"

#include <sys/resource.h>
#include <unistd.h>

enum { LIMIT = 128 };

static const char *refused(const char *call)
{
    if (errno != EMFILE)
        fprintf(stderr, "%s fails with the wrong errno\n", call);
    REQUIRE(errno == EMFILE);
    return call;
}

/* What it makes is kept, as a program that carries on would keep it. */
static const char *attempt(void)
{
    struct ibv_device **devices = ibv_get_device_list(NULL);
    struct ibv_context *context;
    struct ibv_pd *pd;

    if (!devices)
        return refused("ibv_get_device_list");
    REQUIRE(devices[0]);
    if (!(context = ibv_open_device(devices[0])))
        return refused("ibv_open_device");
    if (!(pd = ibv_alloc_pd(context)))
        return refused("ibv_alloc_pd");
    if (!ibv_create_cq(context, 1, NULL, NULL, 0))
        return refused("ibv_create_cq");
    if (!ibv_create_comp_channel(context))
        return refused("ibv_create_comp_channel");

    struct loopback end = loopback_open(pd);
    enum ibv_wc_status status = loopback_write(&end, 1, loopback_target(&end), end.mr->rkey);

    loopback_close(&end);
    REQUIRE(status == IBV_WC_SUCCESS || status == IBV_WC_RETRY_EXC_ERR);
    return status ? "the transfer" : "nothing";
}

int main(int argc, char **argv)
{
    int taken[LIMIT], count = 0;

    alarm(120); /* a hang must not outlive the test */

    REQUIRE(argc == 2 && setrlimit(RLIMIT_NOFILE, &(struct rlimit){LIMIT, LIMIT}) == 0);
    while ((taken[count] = dup(STDERR_FILENO)) >= 0)
        count++;
    for (long spare = strtol(argv[1], NULL, 10); spare > 0 && count; spare--)
        close(taken[--count]);

    const char *failed = attempt();

    while (count)
        close(taken[--count]);
    puts(failed);

    struct ibv_pd *pd = open_pd();
    struct loopback end = loopback_open(pd);

    loopback_check(&end, 2);
    loopback_close(&end);
    close_pd(pd);
    return 0;
}
