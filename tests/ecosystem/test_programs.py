"""Debian's own verbs programs, unmodified. Counters prove that softhca carried the traffic."""
import re
import signal
import time
from pathlib import Path

import pytest

from processes import free_port, wait_until

ALL_SIZES = [1 << power for power in range(1, 24)]  # perftest's -a
COUNTER = "libcount_allocations.so"
ERROR_COUNTERS = ["req_cqe_error", "resp_cqe_error", "port_rcv_errors", "wrong_source"]


def clean_counters(fabric):
    counters = fabric.counters()
    assert not {name: counters[name] for name in ERROR_COUNTERS if counters[name]}
    assert fabric.mode == "default" or counters["direct_bytes"] == 0
    return counters


def perftest_rows(process):
    """The size and the number of iterations in each line of results."""
    return [(int(size), int(count))
            for size, count in re.findall(r"^ *(\d+) +(\d+) +\d+\.\d+", process.stdout, re.M)]


def test_devices_are_listed_with_their_own_guids(fabric):
    def listed(*options):
        output = fabric.run("ibv_devices", options=options).stdout
        return dict(re.findall(r"(\w+)\s+([0-9a-f]{16})", output))

    assert list(listed()) == ["softhca0"]
    three = listed("--devices", 3)
    assert list(three) == ["softhca0", "softhca1", "softhca2"]
    assert len(set(three.values())) == 3


def test_devinfo_shows_an_active_base_port(fabric):
    process = fabric.run("ibv_devinfo", "-v")
    # The first max_sge is the device's; tag matching has another.
    fields = dict(reversed(re.findall(r"^\s*([^:\n]+):[ \t]+(.*)$", process.stdout, re.M)))
    assert process.stderr == ""
    assert fields["hca_id"] == "softhca0"
    assert fields["state"] == "PORT_ACTIVE (4)"
    assert fields["link_layer"] == "Ethernet"
    assert all(f"GID[{index:3}]" in fields for index in range(4))
    connectx3 = {"max_qp": 131000, "max_qp_wr": 16351, "max_sge": 32, "max_cqe": 4194303,
                 "max_mr": 524032, "max_qp_rd_atom": 16, "max_srq": 65472}
    assert not [name for name, least in connectx3.items() if int(fields[name]) < least]


@pytest.mark.parametrize("option", ["-c", "-e"])
@pytest.mark.parametrize("kind", ["rc", "uc", "ud", "srq"])
def test_pingpong(each_fabric, kind, option):
    rounds, size = 320, 1024 if kind == "ud" else 16384
    sides = each_fabric.pair([f"ibv_{kind}_pingpong", "-g", 0, option, "-n", rounds, "-s", size,
                              "-p", "{port}"])
    for side in sides:
        assert f"{rounds} iters in" in side.stdout
        assert "invalid data" not in side.stdout  # -c finds it, but still succeeds
    counters = clean_counters(each_fabric)
    assert counters["received_messages"] >= 2 * rounds
    assert counters["received_bytes"] >= 2 * rounds * size


@pytest.mark.parametrize("events", [[], ["-e"]], ids=["polling", "events"])
def test_xsrq_pingpong(each_fabric, events):
    rounds = 200
    each_fabric.pair(["ibv_xsrq_pingpong", "-g", 0, "-n", rounds, *events, "-p", "{port}"])
    assert clean_counters(each_fabric)["received_messages"] == 2 * rounds


@pytest.mark.parametrize("index", range(4))
def test_every_gid_index_works(fabric, index):
    fabric.pair(["ibv_rc_pingpong", "-g", index, "-n", 10, "-p", "{port}"])
    assert clean_counters(fabric)["received_messages"] == 20


def run_perftest(fabric, program, *options):
    _, client = fabric.pair([program, "-F", *options, "-p", "{port}"])
    rows = perftest_rows(client)
    counters = clean_counters(fabric)
    assert counters["sent_messages"] >= sum(count for _, count in rows) > 0
    assert counters["sent_bytes"] >= sum(size * count for size, count in rows)
    return [size for size, _ in rows]


@pytest.mark.thorough
@pytest.mark.parametrize("measure", ["lat", "bw"])
@pytest.mark.parametrize("operation", ["send", "write", "read", "atomic"])
def test_perftest_with_default_options(each_fabric, operation, measure):
    size = 8 if operation == "atomic" else {"lat": 2, "bw": 65536}[measure]
    assert run_perftest(each_fabric, f"ib_{operation}_{measure}") == [size]


# perftest times the CPU's clock anew for each size, which takes ten seconds in a latency run.
@pytest.mark.thorough
@pytest.mark.parametrize("measure", [pytest.param("lat", marks=pytest.mark.slow), "bw"])
@pytest.mark.parametrize("operation", ["send", "write", "read"])
def test_perftest_with_all_sizes(each_fabric, operation, measure):
    assert run_perftest(each_fabric, f"ib_{operation}_{measure}", "-a", "-n", 10) == ALL_SIZES


def test_bulk_is_copied_directly_where_the_kernel_allows(fabric):
    fabric.environment.pop("SOFTHCA_FINDINGS", None)  # --strict copies nothing directly
    yama = Path("/proc/sys/kernel/yama/ptrace_scope")
    if yama.exists() and int(yama.read_text()) > 0:
        pytest.skip("Yama forbids copies between unrelated processes")
    run_perftest(fabric, "ib_write_bw", "-s", 1 << 20, "-n", 100)
    assert fabric.counters()["direct_bytes"] >= 50 << 20


@pytest.mark.unsanitized
@pytest.mark.parametrize("program", ["ib_send_bw -s 8", "ib_send_bw -e", "ib_write_bw -s 8",
                                     "ib_read_bw", "ib_atomic_bw"])
def test_the_steady_data_path_allocates_nothing(fabric, program):
    def allocations(count):
        sides = fabric.pair([*program.split(), "-F", "-N", "-n", count, "-p", "{port}"],
                            env={"LD_PRELOAD": str(fabric.build.directory / COUNTER)})
        return sum(int(re.search(r"(\d+) allocations", side.stderr)[1]) for side in sides)

    # Setting up varies by a few: two processes may call each other at once, for example.
    few = allocations(200)
    assert few > 0 and allocations(10_000) < few + 16


def activity(pid):
    """The CPU ticks and context switches of each thread."""
    return [(task.joinpath("stat").read_text().rpartition(")")[2].split()[11:13],
             re.findall(r"ctxt_switches:\s*(\d+)", task.joinpath("status").read_text()))
            for task in sorted(Path(f"/proc/{pid}/task").iterdir())]


@pytest.mark.parametrize("program", ["ib_write_bw", "ib_send_bw -e"])
def test_connected_but_idle_process_never_runs(make_fabric, program):
    fabric, port = make_fabric("ring"), free_port()
    command = [*program.split(), "-F", "-N", "-n", 10**8, "-p", port]
    server = fabric.start(*command)
    server.wait_for_listener(port)
    client = fabric.start(*command, "127.0.0.1")
    client.wait_for(lambda: fabric.counters()["sent_messages"] > 1000)
    client.send_signal(signal.SIGSTOP)

    def sleeps_undisturbed():
        before = activity(server.pid)
        time.sleep(1.5)
        return activity(server.pid) == before

    wait_until(sleeps_undisturbed, "the server to fall asleep", timeout=30)
    assert server.returncode is None


def test_fabrics_are_isolated(make_fabric):
    here, there, port = make_fabric(), make_fabric(), free_port()
    command = ["ibv_ud_pingpong", "-g", 0, "-p", port]
    there.start(*command).wait_for_listener(port)
    client = here.start(*command, "127.0.0.1")

    def datagram_ended_here():
        counters = here.counters()
        return counters["port_xmit_discards"] + counters["port_rcv_packets"] > 0

    client.wait_for(datagram_ended_here)
    assert there.counters()["port_rcv_packets"] == 0


def test_fabric_that_others_can_enter_is_refused(fabric):
    fabric.spawn("mkdir", "-m", "777", fabric.path).wait()
    process = fabric.run("ibv_rc_pingpong", "-g", 0, "-p", free_port(), check=False)
    assert process.returncode > 0
    assert str(fabric.path) in process.stderr


PYTHON_SCRIPT = """
import ctypes, os, subprocess
print(sorted(os.listdir("/proc/self/fd")), len(os.listdir("/proc/self/task")))
print([line for line in open("/proc/self/status") if line.startswith(("SigB", "SigI", "SigC"))])
print(ctypes.CDLL("libm.so.6").ilogb(ctypes.c_double(1024)), subprocess.getoutput("echo child"))
os.stat("/absent")
"""

ORDINARY_COMMANDS = {
    "shell": ["bash", "-c", "umask 027; echo a >f; stat -c %a f; cat f g; ls /proc/self/fd; rm f"],
    "python": ["/usr/bin/python3", "-c", PYTHON_SCRIPT],
    "compiler": ["sh", "-c", 'echo "$0" | cc -O2 -xc - && ./a.out && cksum a.out',
                 '#include <stdio.h>\nint main(void) { puts("compiled"); }'],
}


@pytest.mark.parametrize("name", ORDINARY_COMMANDS)
def test_program_without_rdma_is_unchanged(fabric, name):
    plain = fabric.spawn(*ORDINARY_COMMANDS[name]).wait(check=False)
    preloaded = fabric.run(*ORDINARY_COMMANDS[name], check=False)
    assert plain.stdout
    assert (preloaded.returncode, preloaded.stdout, preloaded.stderr) == (
        plain.returncode, plain.stdout, plain.stderr)
    assert not fabric.path.exists()
