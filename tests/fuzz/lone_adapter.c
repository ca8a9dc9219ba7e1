#include "lone_adapter.h"

#include "fuzz.h"

#include <ftw.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

static char fabric[PATH_MAX];
static struct shard *shard;

static int remove_entry(const char *path, const struct stat *status, int type, struct FTW *place)
{
    (void)status;
    (void)type;
    (void)place;
    return remove(path);
}

static void remove_fabric(void)
{
    nftw(fabric, remove_entry, 1, FTW_DEPTH | FTW_PHYS);
    if (shard)
        shard_leave(shard);
}

/* A member reaches itself as it does any peer, and only its thread can answer the greeting. */
static void meet_self(void)
{
    const struct shm_peer *self = shm_peer_of_member(&shard->shm, shard->member.number);

    for (int waited = 0; self && !self->base.tables; waited++) {
        REQUIRE(waited < 30000);
        shard_leave(shard);
        fuzz_clock += MILLISECOND; /* the thread may be waiting for its turn by the clock */
        usleep(1000);
        shard_enter(shard);
    }
}

static void ignore_change(struct adapter *adapter, const struct port *port, enum port_event event)
{
    (void)adapter, (void)port, (void)event;
}

void lone_fabric_start(const char *link_layer)
{
    for (const struct setting *setting = setting_table; setting->option; setting++)
        unsetenv(setting->variable);
    snprintf(fabric, sizeof(fabric), "%s/softhca-fuzz-XXXXXX", getenv("TMPDIR") ?: "/tmp");
    REQUIRE(mkdtemp(fabric) && setenv("SOFTHCA_FABRIC", fabric, 1) == 0);
    REQUIRE(setenv("SOFTHCA_DEVICES", "2", 1) == 0);
    REQUIRE(setenv("SOFTHCA_LINK_LAYER", link_layer, 1) == 0);
    atexit(remove_fabric);
}

struct shard *lone_adapter_start(const char *link_layer)
{
    static const struct adapter_face face = {.port_event = ignore_change};

    lone_fabric_start(link_layer);
    shard = process_open_shard(&face);
    REQUIRE(shard && !shard->network);
    meet_self();
    return shard;
}

uint64_t lone_adapter_settle(void)
{
    do
        shard_flush(shard);
    while (shard_receive(shard));
    return shard_settle(shard, fuzz_clock);
}
