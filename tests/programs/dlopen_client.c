/*
 * dlopen_client LIBRARY [PLUGIN]: moves data with verbs that it finds as NCCL does, by dlopen and
 * dlvsym. Then loads the plugin, which only its RUNPATH leads to.
 */
#include <dlfcn.h>

static void *libibverbs;

#define VERB(name) ((__typeof__(&(name)))dlvsym(libibverbs, #name, "IBVERBS_1.1"))
#include "base/portable.h"
#include "loopback.h"

int main(int argc, char **argv)
{
    REQUIRE(argc > 1);
    libibverbs = dlopen(argv[1], RTLD_NOW | RTLD_LOCAL);
    REQUIRE(libibverbs);
    REQUIRE(dlvsym(libibverbs, "ibv_reg_mr_iova2", "IBVERBS_1.8"));
    REQUIRE(!dlvsym(libibverbs, "ibv_reg_mr_iova2", "IBVERBS_1.1"));

    struct ibv_pd *pd = open_pd();
    struct loopback end = loopback_open(pd);
    loopback_check(&end, 1);
    loopback_close(&end);
    close_pd(pd);
    REQUIRE(dlclose(libibverbs) == 0);
    REQUIRE(argc == 2 || dlopen(argv[2], RTLD_NOW));
    return 0;
}
