/* Many rounds, to show that nothing piles up. */
#include "base/portable.h"
#include "conform/cm.h"

#include <dirent.h>
#include <malloc.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#define GROUP "soak"

struct usage {
    long descriptors;
    long heap_bytes;
    long resident_bytes;
};

#if HAS_GLIBC(33)
#define heap_in_use() mallinfo2().uordblks
#elif defined(__GLIBC__)
#define heap_in_use() mallinfo().uordblks
#else
#define heap_in_use()                                                                              \
    0 /* musl does not tell, which leaves the coarser check of resident memory                     \
       */
#endif

/* Closed connections linger in time-wait, and how many do depends on the machine's speed. */
static struct usage measure_at_rest(void)
{
    enum { REST_SECONDS = 3 };

    sleep(REST_SECONDS);

    struct usage usage = {.heap_bytes = (long)heap_in_use()};
    DIR *descriptors = MADE(opendir("/proc/self/fd"));
    FILE *pages = MADE(fopen("/proc/self/statm", "re"));
    char line[128];

    while (readdir(descriptors))
        usage.descriptors++;
    EXPECT(fgets(line, sizeof(line), pages) && strchr(line, ' '));
    usage.resident_bytes = strtol(strchr(line, ' '), NULL, 10) * getpagesize();
    closedir(descriptors);
    fclose(pages);
    return usage;
}

/* Returns the port that the client had. */
static in_port_t connect_and_disconnect(struct link *link)
{
    expect_traffic(link_establish(link)->end);
    in_port_t port = rdma_get_src_port(link->id);

    if (self.side == A)
        MUST_SYS(rdma_disconnect(link->id));
    expect_cm_event(link->channel, RDMA_CM_EVENT_DISCONNECTED, 0);
    if (self.side == B)
        MUST_SYS(rdma_disconnect(link->id));
    barrier();
    link_release(link);
    SHARE(A, port);
    return port;
}

CHECK(connect_and_disconnect, PAIR | HEAVY,
      "10,000 rounds of connect and disconnect leak no memory, descriptor or port.",
      MAN("rdma_disconnect") "; " MAN("rdma_create_id"))
{
    enum { WARM_UP = 2000, ROUNDS = 10000 };
    struct link *link = link_listen(RDMA_PS_TCP, own_ip(), 1);
    union ip wildcard = {.storage.ss_family = own_ip().any.sa_family};
    struct usage before = {0};

    for (int round = -WARM_UP; round < ROUNDS; round++) {
        if (round == 0)
            before = measure_at_rest();
        during("round %d", round);
        set_port(&wildcard, connect_and_disconnect(link));
        ON (B)
            MUST_SYS(rdma_destroy_id(bound_id(link->channel, RDMA_PS_TCP, wildcard)));
    }
    during("after %d rounds", ROUNDS);

    struct usage after = measure_at_rest();
    EXPECT_EQ(after.descriptors, before.descriptors);
    /* The smallest allocation is 32 bytes, and malloc's own caches hold a few. */
    EXPECT_LE(after.heap_bytes - before.heap_bytes, 4 * ROUNDS);
#ifndef __SANITIZE_ADDRESS__ /* which keeps freed memory in quarantine */
    EXPECT_LE(after.resident_bytes - before.resident_bytes, 512 * ROUNDS);
#endif
}
