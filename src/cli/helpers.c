/* Subcommands that are programs of their own, since they link to the stock libibverbs. */
#include "cli/cli.h"

#include <stdlib.h>

int conform_main(int argc, char **argv)
{
    (void)argc;
    setenv("SOFTHCA_LOG", "quiet", 0); /* the checks make their mistakes on purpose */
    execute(find_own_file("softhca-conform", HELPER_DIRECTORY), argv);
}

int bench_main(int argc, char **argv)
{
    (void)argc;
    prepare_environment();
    execute(find_own_file("softhca-bench", HELPER_DIRECTORY), argv);
}
