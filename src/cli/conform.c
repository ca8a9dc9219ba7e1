/* softhca conform: a program of its own, since it alone links to the stock libibverbs. */
#include "cli/cli.h"

int conform_main(int argc, char **argv)
{
    (void)argc;
    execute(find_own_file("softhca-conform", HELPER_DIRECTORY), argv);
}
