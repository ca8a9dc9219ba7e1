"""Debian's programs between nodes of an InfiniBand fabric, with no option about GIDs."""
import re

import pytest

from fabrics import RXM_LOOKS_SELDOM

OVER_UCX = ["--mca", "pml", "ucx"]
NODES = "abcd"


@pytest.fixture
def fabric(make_fabric):
    return make_fabric("infiniband")


def serve(fabric, node, *command, ready="rdma_cm LISTEN: ok"):
    server = fabric.start(*command, options=["--node", node, "--log", "calls"])
    server.wait_for_output(ready)
    return server


def assert_crossed(fabric, source, sink, size):
    assert fabric.counters(node=source)["port_xmit_bytes"] >= size
    assert fabric.counters(node=sink)["port_rcv_bytes"] >= size


@pytest.mark.parametrize("kind", ["rc", "uc", "ud", "srq", "xsrq"])
def test_pingpong(fabric, kind):
    check = [] if kind == "xsrq" else ["-c"]
    sides = fabric.pair([f"ibv_{kind}_pingpong", *check, "-n", 100, "-s", 2048, "-p", "{port}"],
                        nodes="ab")
    assert not any("invalid data" in side.stdout or side.stderr for side in sides)
    assert_crossed(fabric, "b", "a", 100 * 2048)


@pytest.mark.parametrize("command, size", [
    ("ib_send_bw", 65536), ("ib_write_bw", 65536), ("ib_read_bw", 0), ("ib_atomic_bw", 0),
    ("ib_write_lat", 2), ("ib_send_bw -c UD -s 2048", 2048), ("ib_write_bw -c UC", 65536),
    ("ib_send_bw -c XRC", 65536), ("ib_write_bw -R", 65536)])
def test_perftest(fabric, command, size):
    words = [*command.split(), "-F", "-n", 200, "-p", "{port}"]
    if "-R" in words:
        _, client = fabric.pair(words, [*words, "a"], nodes="ab", options=["--log", "calls"],
                                ready=lambda server: "LISTEN: ok" in server.stderr)
    else:
        _, client = fabric.pair(words, nodes="ab")
    assert re.search(r"Link type +: IB", client.stdout) and "#iterations" in client.stdout
    assert fabric.counters(node="b")["sent_messages"] >= 200
    assert_crossed(fabric, "b", "a", 200 * size)


def test_qperf(fabric):
    tests = ["rc_bw", "rc_rdma_read_lat", "uc_lat", "ud_lat", "rc_fetch_add_mr"]
    server = ["qperf", "-lp", "{port}"]
    _, client = fabric.pair(server, [*server, "127.0.0.1", "-t", 1, *tests, "quit"], nodes="ab")
    assert all(f"{test}:" in client.stdout for test in tests) and not client.stderr
    assert_crossed(fabric, "b", "a", 65536)


@pytest.mark.parametrize("server, client", [
    ("rping -s -V -C 5 -a 0.0.0.0", "rping -c -V -C 5 -a a"),
    ("udaddy -C 10", "udaddy -C 10 -s a"),
    ("ucmatose -c 4 -C 10", "ucmatose -c 4 -C 10 -s a"),
    ("rdma_xserver -c x", "rdma_xclient -c x -s 127.2.0.1"),
    ("rstream -T verify -S 9000 -C 5 -I 5", "rstream -T verify -S 9000 -C 5 -I 5 -s a"),
    ("ucmatose -f gid -b {gid} -C 10", "ucmatose -f gid -s {gid} -C 10"),
    ("udaddy -f gid -b {gid} -C 10", "udaddy -f gid -s {gid} -C 10"),
    ("rstream -f gid -b {gid} -S 99 -C 5 -I 5", "rstream -f gid -s {gid} -S 99 -C 5 -I 5"),
])
def test_connection_manager(fabric, server, client):
    report = fabric.run("ibv_devinfo", "-v", options=["--node", "a"]).stdout
    gid = re.search(r"GID\[  0\]:\s+(\S+)", report)[1]
    listener = serve(fabric, "a", *server.format(gid=gid).split())
    fabric.run(*client.format(gid=gid).split(), options=["--node", "b"])
    listener.wait()
    assert fabric.counters(node="a")["received_messages"] >= 1


def test_a_program_brings_its_own_path_record(fabric):
    fabric.run("rdma_cm_cases", "own_path")


def test_mckey_reaches_the_ports_that_have_joined(fabric):
    command = ["mckey", "-m", "239.1.2.3", "-C", 10]
    receivers = [serve(fabric, node, *command, ready="attached to") for node in "aab"]
    receivers.pop(0).close()  # its port stays in the group for the other
    sender = fabric.run(*command, "-s", options=["--node", "c"])
    assert re.search(r"joined dgid: ff12:4001:ffff::f01:203 mlid 0xc0", sender.stdout)
    for receiver in receivers:
        assert "data transfers complete" in receiver.wait().stdout
    assert [fabric.counters(node=node)["multicast_rcv_packets"] for node in "ab"] == [10, 10]


def test_a_group_that_nobody_joined_stays_on_its_node(fabric):
    assert fabric.run("unjoined_group").stdout == "same node: 1\nother node: 0\n"


@pytest.mark.parametrize("endpoint", ["msg", "rdm", "dgram"])
def test_libfabric(fabric, endpoint):
    command = ["fi_pingpong", "-p", "verbs", "-e", endpoint, "-c", "-I", 20, "-S", 1024]
    for nodes in "ab", "cd":
        fabric.pair([*command, "-B", "{port}"], [*command, "-P", "{port}", "127.0.0.1"],
                    nodes=nodes, env=RXM_LOOKS_SELDOM)
        assert_crossed(fabric, *nodes, 20 * 1024)


@pytest.mark.unsanitized
@pytest.mark.parametrize("transports", ["rc_verbs,ud_verbs", "ud_verbs"])
def test_ucx(fabric, transports):
    server = ["ucx_perftest", "-p", "{port}"]
    fabric.pair(server, [*server, "127.0.0.1", "-w", 10, "-t", "tag_bw", "-s", 1 << 20, "-n", 20],
                nodes="ab", env={"UCX_TLS": transports})
    assert_crossed(fabric, "b", "a", 20 << 20)


@pytest.mark.unsanitized
@pytest.mark.parametrize("choice, env", [
    (OVER_UCX, {"UCX_TLS": "rc_verbs,ud_verbs"}),
    (OVER_UCX, {"UCX_TLS": "ud_verbs"}),
    ("--mca pml cm --mca mtl ofi --mca mtl_ofi_provider_include verbs;ofi_rxm".split(), {}),
], ids=["ucx-rc", "ucx-ud", "libfabric"])
def test_open_mpi_across_four_nodes(fabric, choice, env):
    ranks = [word for node in NODES
             for word in (":", "-n", 1, "softhca", "run", "--node", node, "mpi_collectives")]
    job = fabric.spawn("mpirun", "--oversubscribe", "--bind-to", "none", *choice,
                       "--mca", "btl", "self", *ranks[1:], env=env).wait()
    assert "4 ranks, 0 wrong elements" in job.stdout
    for node in NODES:
        assert_crossed(fabric, node, node, 3 * 32768 * 8)
