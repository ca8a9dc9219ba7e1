"""UCX and Open MPI, unmodified, with no settings beyond the choice of transport."""
import pytest

import conda
from symbols import public_symbols

TRANSPORTS = ["rc_verbs", "ud_verbs"]
MLX5_TRANSPORTS = ["rc_mlx5", "ud_mlx5", "dc_mlx5"]

# Debian's Open MPI ships with UCX turned off.
OVER_UCX = ["--mca", "pml", "ucx"]

# These pass under the sanitizers too, but take fifteen times as long.
pytestmark = pytest.mark.unsanitized


def choose(transport):
    """UCX sets up its RC connections over UD."""
    over_ud = "," + transport.replace("rc", "ud") if transport.startswith("rc") else ""
    return {"UCX_TLS": transport + over_ud, "SOFTHCA_MLX5": str(int(transport in MLX5_TRANSPORTS))}


def perftest(fabric, *arguments, program="ucx_perftest", env=None, on_both=()):
    # Debian 13's is built with MPI, and by default expects to be started by mpirun.
    has_mpi_mode = "MPI mode" in fabric.spawn(program, "-h").wait(check=False).stdout
    server = [program, "-p", "{port}", *["-P", "0"] * has_mpi_mode, *on_both]
    _, client = fabric.pair(server, [*server, "127.0.0.1", "-w", "10", *arguments], env=env)
    assert "Final:" in client.stdout, client
    assert "ERROR" not in client.stdout + client.stderr, client


def test_ucx_lists_both_transports(fabric):
    report = fabric.run("ucx_info", "-d").stdout
    for transport in TRANSPORTS:
        assert f"Transport: {transport}\n#         Device: softhca0:1" in report
    assert "ERROR" not in report and "WARN" not in report


@pytest.mark.parametrize("transport", TRANSPORTS)
@pytest.mark.parametrize("test, size, count", [
    ("tag_lat", 8, 1000),
    ("tag_bw", 1 << 20, 50),
    ("ucp_put_bw", 65536, 200),
    ("ucp_get", 65536, 200),
    ("ucp_fadd", 8, 500),
])
def test_ucx_perftest(fabric, transport, test, size, count):
    # UCX 1.18's default fence needs a key that only its mlx5 transport makes.
    env = {**choose(transport), "UCX_FENCE_MODE": "weak"}
    perftest(fabric, "-t", test, "-s", size, "-n", count, env=env)
    counters = fabric.counters()
    assert counters["sent_messages"] >= count
    assert counters["sent_bytes"] >= size * count


@pytest.mark.parametrize("transport", TRANSPORTS)
def test_ucx_transport_alone(fabric, transport):
    """Below UCP, which could otherwise have used UD for everything."""
    perftest(fabric, "-t", "am_lat", "-n", "1000", on_both=["-x", transport, "-d", "softhca0:1"])
    assert fabric.counters()["received_messages"] >= 2000


@pytest.mark.parametrize("transport", TRANSPORTS)
def test_mpi_collectives_of_eight_ranks(fabric, transport):
    job = fabric.run("mpirun", "-n", "8", "--oversubscribe", "--bind-to", "none", *OVER_UCX,
                     "--mca", "btl", "self", "mpi_collectives", env=choose(transport))
    assert "8 ranks, 0 wrong elements" in job.stdout
    largest_all_to_all = 8 * 7 * 32768 * 8
    assert fabric.counters()["sent_bytes"] >= largest_all_to_all


@pytest.mark.parametrize("transport", TRANSPORTS)
def test_strict_finds_no_race_in_an_mpi_job(make_fabric, transport):
    job = make_fabric("strict").run("mpirun", "-n", "3", "--oversubscribe", "--bind-to", "none",
                                    *OVER_UCX, "--mca", "btl", "self", "mpi_collectives",
                                    env=choose(transport))
    assert "3 ranks, 0 wrong elements" in job.stdout


MLX5_PERFTESTS = [
    ("tag_lat", 8, 100),
    ("tag_bw", 1 << 20, 10),
    ("ucp_put_bw", 65536, 50),
    ("ucp_get", 65536, 50),
    ("ucp_fadd", 8, 100),
]


def mlx5_perftest(fabric, transport, test, size, count, program="ucx_perftest", devx="yes"):
    """With "yes", UCX fails rather than do without DEVX. Its default fence needs that."""
    env = {**choose(transport), "UCX_IB_MLX5_DEVX": devx}
    if devx == "no":
        env["UCX_FENCE_MODE"] = "weak"
    perftest(fabric, "-t", test, "-s", size, "-n", count, program=program, env=env)
    counters = fabric.counters("mlx5_0")
    assert counters["sent_messages"] >= count
    assert counters["sent_bytes"] >= size * count


def mlx5_collectives(fabric, transport):
    job = fabric.run("mpirun", "-n", "3", "--oversubscribe", "--bind-to", "none", *OVER_UCX,
                     "--mca", "btl", "self", "mpi_collectives",
                     env={**choose(transport), "UCX_IB_MLX5_DEVX": "yes"})
    assert "3 ranks, 0 wrong elements" in job.stdout
    largest_all_to_all = 3 * 2 * 32768 * 8
    assert fabric.counters("mlx5_0")["sent_bytes"] >= largest_all_to_all


@pytest.mark.parametrize("transport", MLX5_TRANSPORTS)
class TestMlx5:
    """UCX writes the entries itself. It may use no other transport, so the counters are proof."""

    @pytest.mark.parametrize("test, size, count", MLX5_PERFTESTS)
    def test_ucx_perftest(self, fabric, transport, test, size, count):
        mlx5_perftest(fabric, transport, test, size, count)

    def test_without_devx(self, fabric, transport):
        mlx5_perftest(fabric, transport, "tag_bw", 1 << 20, 10, devx="no")

    @pytest.mark.slow
    @pytest.mark.thorough
    def test_sleeping_on_events(self, fabric, transport):
        perftest(fabric, "-t", "tag_lat", "-n", "100", "-E", "sleep", env=choose(transport))
        assert fabric.counters("mlx5_0")["sent_messages"] >= 200

    @pytest.mark.slow
    @pytest.mark.thorough
    def test_on_infiniband(self, fabric, transport):
        perftest(fabric, "-t", "ucp_fadd", "-s", "8", "-n", "100",
                 env={**choose(transport), "SOFTHCA_LINK_LAYER": "infiniband"})
        assert fabric.counters("mlx5_0")["sent_messages"] >= 100

    def test_ucx_transport_alone(self, fabric, transport):
        perftest(fabric, "-t", "am_lat", "-n", "100", on_both=["-x", transport, "-d", "mlx5_0:1"],
                 env=choose(transport))
        assert fabric.counters()["received_messages"] >= 200

    def test_mpi_collectives(self, fabric, transport):
        mlx5_collectives(fabric, transport)

    @pytest.mark.slow
    @pytest.mark.thorough
    def test_strict_finds_no_race_in_an_mpi_job(self, make_fabric, transport):
        mlx5_collectives(make_fabric("strict"), transport)


@pytest.fixture(scope="module")
def conda_forge():
    """The programs of conda-forge's current rdma-core and UCX."""
    with conda.conda_forge("rdma-core", "ucx") as prefix:
        yield prefix


@pytest.mark.slow
class TestCondaForge:
    def test_every_public_symbol_is_ours(self, build, conda_forge):
        assert public_symbols(conda_forge / "lib/libibverbs.so.1") <= public_symbols(build.library)

    @pytest.mark.parametrize("case", ["verb-left-to-stock-library", "newer-verbs"])
    def test_our_program_on_its_libibverbs(self, fabric, conda_forge, case):
        env = {"LD_LIBRARY_PATH": str(conda_forge / "lib")}
        assert str(conda_forge) in fabric.run("ldd", fabric.build.directory / "device_cases",
                                              env=env).stdout
        fabric.run("device_cases", case, env=env)

    def test_resolve_addrinfo(self, fabric, conda_forge):
        fabric.run("rdma_cm_cases", "resolve_addrinfo",
                   env={"LD_LIBRARY_PATH": str(conda_forge / "lib")})

    def test_devinfo(self, fabric, conda_forge):
        report = fabric.run(conda_forge / "bin/ibv_devinfo", "-v").stdout
        assert "softhca0" in report and "PORT_ACTIVE" in report and "RoCE v2" in report

    @pytest.mark.parametrize("kind", ["rc", "ud", "srq"])
    def test_pingpong(self, fabric, conda_forge, kind):
        fabric.pair([conda_forge / f"bin/ibv_{kind}_pingpong", "-g", "0", "-p", "{port}"])
        assert fabric.counters()["received_messages"] >= 2000

    @pytest.mark.parametrize("transport", TRANSPORTS)
    def test_ucx_perftest(self, fabric, conda_forge, transport):
        perftest(fabric, "-t", "tag_bw", "-s", 1 << 20, "-n", 50,
                 program=conda_forge / "bin/ucx_perftest", env=choose(transport))
        assert fabric.counters()["sent_bytes"] >= 50 << 20

    @pytest.mark.parametrize("transport", MLX5_TRANSPORTS)
    @pytest.mark.parametrize("test, size, count", [
        row if row[0] == "ucp_put_bw" else pytest.param(*row, marks=pytest.mark.thorough)
        for row in MLX5_PERFTESTS])
    def test_mlx5_perftest(self, fabric, conda_forge, transport, test, size, count):
        mlx5_perftest(fabric, transport, test, size, count, conda_forge / "bin/ucx_perftest")
