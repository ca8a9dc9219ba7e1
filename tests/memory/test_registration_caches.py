"""UCX, libfabric and Open MPI watch the same calls as softhca, to keep registrations fresh."""
import os
import re

import pytest

pytestmark = [pytest.mark.unsanitized, pytest.mark.parametrize("mode", ["default", "zero-copy"])]

OVER_UCX = {"OMPI_MCA_pml": "ucx", "OMPI_MCA_pml_ucx_tls": "any", "OMPI_MCA_pml_ucx_devices": "any",
            "UCX_TLS": "rc_verbs,ud_verbs", "UCX_RNDV_THRESH": "64k"}
OVER_LIBFABRIC = {"OMPI_MCA_pml": "cm", "OMPI_MCA_mtl": "ofi",
                  "OMPI_MCA_mtl_ofi_provider_include": "verbs;ofi_rxm"}
# Or Open MPI's hooks would take the place of the library's.
OWN_HOOKS = {"OMPI_MCA_memory": "^patcher", "OMPI_MCA_opal_common_ucx_opal_mem_hooks": "0"}

HOOKS = {
    "open-mpi": OVER_UCX,
    "ucx-bistro": {**OVER_UCX, **OWN_HOOKS},
    # Loaded any later, it deadlocks in this mode, with any adapter or none.
    "ucx-reloc": {**OVER_UCX, **OWN_HOOKS, "UCX_MEM_MMAP_HOOK_MODE": "reloc",
                  "LD_PRELOAD": "libucm.so.0:libucs.so.0"},
    "libfabric": {**OVER_LIBFABRIC, **OWN_HOOKS, "FI_MR_CACHE_MONITOR": "memhooks"},
}
SMALLEST_BLOCK = 512 << 10


def reuse_blocks(fabric, *arguments, **start_arguments):
    job = fabric.run("mpirun", "--allow-run-as-root", "-n", 2, "--oversubscribe", "--bind-to",
                     "none", "--mca", "btl", "self", "mpi_reused_blocks", *arguments,
                     options=["--log=calls"], **start_arguments)
    output = job.stdout + job.stderr
    assert "is used after" not in output and not re.search(r"UCX +(WARN|ERROR)", output), job

    ranks = re.findall(r"(\d+) transfers, 0 wrong, (\d) ways reused an address, longest (\S+)",
                       job.stdout)
    assert len(ranks) == 2, job
    assert all(int(reusing) >= 4 and float(longest) < 1.5 for _, reusing, longest in ranks), ranks

    sizes = re.findall(r"ibv_reg_mr: MR \S+ (\d+) bytes", output)
    registrations = sum(int(size) >= SMALLEST_BLOCK for size in sizes)
    assert 10 < registrations < int(ranks[0][0]), "without a cache, each transfer takes two"


@pytest.mark.parametrize("hooks", HOOKS)
def test_with_hooks(make_fabric, mode, hooks):
    reuse_blocks(make_fabric(mode), env=HOOKS[hooks])


@pytest.mark.slow
@pytest.mark.skipif(os.geteuid() != 0, reason="needs root")
def test_with_userfaultfd(make_fabric, mode):
    fabric = make_fabric(mode)
    # libfabric 1.17 never answers a page fault in a mapping that has grown, with any adapter.
    reuse_blocks(fabric, "reallocated", as_user=False,
                 env={**OVER_LIBFABRIC, **OWN_HOOKS, "FI_MR_CACHE_MONITOR": "userfaultfd"})
