"""conda-forge's current Open MPI and MPICH, each over its current UCX and libfabric."""
import pytest

from conda import build_collectives, conda_forge

pytestmark = [pytest.mark.slow, pytest.mark.unsanitized]

OVER_VERBS = {"UCX_TLS": "rc_verbs,ud_verbs", "FI_PROVIDER": "verbs", "MPIR_CVAR_NOLOCAL": "1"}
TRANSPORTS = {
    ("openmpi", "ucx"): {"OMPI_MCA_pml": "ucx"},
    ("openmpi", "libfabric"): {"OMPI_MCA_pml": "cm", "OMPI_MCA_mtl": "ofi"},
    ("mpich", "ucx"): {"MPIR_CVAR_CH4_NETMOD": "ucx"},
    ("mpich", "libfabric"): {"MPIR_CVAR_CH4_NETMOD": "ofi"},
}
LARGEST_BLOCK = 32768 * 8


@pytest.fixture(scope="module", params=[
    pytest.param(name, marks=pytest.mark.xdist_group(name)) for name in ("openmpi", "mpich")])
def mpi(request):
    with conda_forge(request.param, "ucx", "libfabric") as prefix:
        build_collectives(prefix)
        yield request.param, prefix / "bin"


@pytest.mark.parametrize("nodes", [pytest.param("aa", marks=pytest.mark.thorough), "ab"])
@pytest.mark.parametrize("library", ["ucx", "libfabric"])
def test_a_checked_job(fabric, mpi, library, nodes):
    name, programs = mpi
    ranks = [word for node in nodes for word in
             (":", "-n", 1, "softhca", "run", "--node", node, programs / "mpi_collectives")]
    job = fabric.run(programs / "mpiexec", *ranks[1:], env={
        **OVER_VERBS, **TRANSPORTS[name, library],
        "PRTE_MCA_rmaps_default_mapping_policy": ":oversubscribe"})
    assert "2 ranks, 0 wrong elements" in job.stdout
    for node in nodes:
        assert fabric.counters(node=node)["sent_bytes"] >= LARGEST_BLOCK


@pytest.mark.thorough
@pytest.mark.parametrize("transports", ["rc_mlx5,ud_mlx5", "ud_mlx5", "dc_mlx5"])
def test_a_checked_job_on_mlx5(fabric, mpi, transports):
    name, programs = mpi
    job = fabric.run(programs / "mpiexec", "-n", 2, programs / "mpi_collectives", env={
        **OVER_VERBS, **TRANSPORTS[name, "ucx"], "UCX_TLS": transports, "UCX_IB_MLX5_DEVX": "yes",
        "PRTE_MCA_rmaps_default_mapping_policy": ":oversubscribe"}, options=["--mlx5"])
    assert "2 ranks, 0 wrong elements" in job.stdout
    assert fabric.counters("mlx5_0")["sent_bytes"] >= LARGEST_BLOCK
