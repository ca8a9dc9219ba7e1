"""Stock programs between two hosts."""
import os
import re

import pytest

from fabrics import RXM_LOOKS_SELDOM
from machines import TCP_PORT, Peer, connect, run_rounds

GROUPS = {"ipv4": "239.1.2.3", "ipv6": "ff0e::123"}


@pytest.mark.parametrize("program, family", [
    ("ibv_rc_pingpong -c -s 10000", "ipv4"),
    ("ibv_rc_pingpong -c -m 4096 -s 100000", "ipv6"),
    ("ibv_rc_pingpong -c", "link_local"),
    ("ibv_uc_pingpong -c", "ipv4"),
    ("ibv_ud_pingpong -c", "ipv4"),
    ("ibv_ud_pingpong -c -s 4096", "ipv6"),
    ("ibv_srq_pingpong -c", "ipv4"),
])
def test_ping_pong(cluster, program, family):
    index = cluster.a.gid_index(getattr(cluster.a, family))
    client = cluster.pair(*program.split(), "-e", "-n", 100, "-g", index)
    assert "100 iters" in client.stdout and "invalid" not in client.stdout
    assert cluster.a.counters()["received_messages"] >= 100
    assert cluster.a.received_from_network() >= 100


@pytest.mark.parametrize("program", [
    "ib_send_lat", "ib_write_lat", "ib_read_lat", "ib_atomic_lat",
    "ib_send_bw", "ib_write_bw", "ib_read_bw", "ib_atomic_bw", "ib_atomic_bw -A CMP_AND_SWAP",
    "ib_write_bw -b -q 4", "ib_write_bw -c UC", "ib_send_lat -c UC", "ib_send_lat -c UD",
    "ib_send_bw -c XRC",
])
@pytest.mark.thorough
def test_perftest(cluster, program):
    cluster.pair(*program.split(), "-F", "-n", 200, "-x", cluster.a.gid_index(cluster.a.ipv4))
    assert cluster.b.counters()["sent_messages"] >= 200
    assert cluster.a.received_from_network() > 0


def test_perftest_on_dynamic_connections(cluster):
    cluster.pair("env", "SOFTHCA_MLX5=1", "ib_send_bw", "-c", "DC", "-F", "-n", 200,
                 "-x", cluster.a.gid_index(cluster.a.ipv4))
    assert cluster.b.counters()["sent_messages"] >= 200
    assert cluster.a.received_from_network() > 0


def test_perftest_through_the_connection_manager(cluster):
    server = cluster.a.start_listener("ib_write_bw", "-R", "-F", "-n", 200)
    cluster.b.run("ib_write_bw", "-R", "-F", "-n", 200, cluster.a.ipv4)
    server.wait()
    assert cluster.b.counters()["sent_bytes"] >= 200 * 65536


@pytest.mark.parametrize("family", GROUPS)
def test_rping(cluster, family):
    common = ["-a", getattr(cluster.a, family), "-C", 50, "-S", 20000, "-V"]
    server = cluster.a.start_listener("rping", "-s", *common)
    cluster.b.run("rping", "-c", *common)
    server.wait()
    assert cluster.a.counters()["sent_bytes"] >= 2 * 50 * 20000


@pytest.mark.parametrize("endpoint", ["msg", "rdm", "dgram"])
def test_fi_pingpong(cluster, endpoint):
    """It advertises whatever address libfabric finds by itself."""
    command = ["fi_pingpong", "-p", "verbs", "-e", endpoint, "-c", "-I", 20, "-S", 1024]
    server = cluster.a.start(*command, "-B", TCP_PORT, env=RXM_LOOKS_SELDOM)
    server.wait_for_listener(TCP_PORT)
    cluster.b.run(*command, "-P", TCP_PORT, cluster.a.ipv4, env=RXM_LOOKS_SELDOM)
    server.wait()
    for machine in cluster.a, cluster.b:
        assert machine.counters()["received_messages"] >= 20
        assert machine.received_from_network() >= 20


def test_datagram_service_lookup(cluster):
    server = cluster.a.start_listener("udaddy", "-b", cluster.a.ipv4)
    client = cluster.b.run("udaddy", "-s", cluster.a.ipv4)
    assert "test complete" in client.stdout and "test complete" in server.wait().stdout


def test_connecting_to_a_port_that_nobody_listens_on_is_rejected(cluster):
    cluster.a.start_listener("rping", "-s", "-p", 7000)
    client = cluster.b.run("rping", "-c", "-a", cluster.a.ipv4, "-p", 7001, check=False,
                           options=["--log", "packets"])
    assert "RDMA_CM_EVENT_REJECTED, error 8" in client.stderr
    assert client.stderr.count("cm sends REQ") >= 2  # the server might have been about to listen


def test_multicast_reaches_each_member_once(cluster):
    a, b = cluster.a, cluster.b

    def mckey(machine, family, *role):
        return machine.start("stdbuf", "-oL", "mckey", "-m", GROUPS[family],
                             "-b", getattr(machine, family), "-C", 10, *role)

    receivers = [mckey(machine, family) for machine in (a, a, b) for family in GROUPS]
    for receiver in receivers:
        receiver.wait_for_output("joined")
    for process in [mckey(b, family, "-s") for family in GROUPS] + receivers:
        assert "test complete" in process.wait().stdout
    assert (a.counters()["received_messages"], b.counters()["received_messages"]) == (40, 20)
    assert a.counters()["out_of_buffer"] == 0


@pytest.mark.parametrize("link", ["auto", "udp"])
def test_loopback_serves_as_a_network(cluster, link):
    a, options = cluster.a, ["--net", "lo", "--link", link]
    mckey = ["stdbuf", "-oL", "mckey", "-m", GROUPS["ipv4"], "-b", "127.0.0.1", "-C", 10]
    receiver = a.start(*mckey, options=options)
    receiver.wait_for_output("joined")
    sender = a.start(*mckey, "-s", options=options)
    a.pair(["ibv_rc_pingpong", "-e", "-g", 0, "-p", "{port}"], options=options)
    sender.wait()
    receiver.wait()
    assert a.counters()["received_messages"] == 10 + 2 * 1000
    assert (a.received_from_network() > 2000) == (link == "udp")


@pytest.mark.parametrize("link, uses_udp", [("auto", False), ("udp", True)])
def test_peers_on_one_host_share_memory_unless_told_not_to(cluster, link, uses_udp):
    a, options = cluster.a, ["--link", link]
    peers = connect(Peer(a, options=options, operation="write"),
                    Peer(a, options=options, operation="write", target=True))
    run_rounds(peers, 400 if uses_udp else 40)
    assert (a.received_from_network() > 1000) == uses_udp  # steering sends a few of its own


@pytest.mark.unsanitized
def test_mpi_job_with_two_ranks_on_each_host(cluster):
    a, b = cluster.a, cluster.b
    # Stands in for ssh: hands the command to a shell that waits on the other host.
    pipe, agent = a.directory / "commands", a.directory / "agent"
    os.mkfifo(pipe)
    pipe.chmod(0o666)
    agent.write_text(f'#!/bin/sh\nshift\necho "$@" >{pipe}\n')
    agent.chmod(0o755)
    b.spawn("sh", pipe, env={"TMPDIR": str(b.directory)})
    settings = {"plm_rsh_agent": agent, "pml": "ucx", "btl": "self", "mpi_yield_when_idle": 1}
    job = a.spawn("mpirun", "--allow-run-as-root", "--bind-to", "none", "--leave-session-attached",
                  "--host", f"{a.host.name}:2,{b.ipv4}:2", "-x", "UCX_TLS=rc_verbs,ud_verbs",
                  *(word for setting in settings.items() for word in ("--mca", *setting)),
                  "softhca", "run", "mpi_collectives", env={"TMPDIR": str(a.directory)})
    assert "4 ranks, 0 wrong elements" in job.wait().stdout
    for machine in a, b:
        assert machine.counters()["sent_bytes"] > 100_000
        assert machine.received_from_network() > 100


def test_port_follows_the_interface(cluster):
    a, interface = cluster.a, cluster.a.host.interface

    def port(field):
        return re.search(rf"\s{field}:\s+(\w+)", a.run("ibv_devinfo").stdout)[1]

    watcher = a.start("ibv_asyncwatch")
    watcher.wait_for_output("async event FD")
    assert (port("state"), port("active_mtu")) == ("PORT_ACTIVE", "4096")

    a.host.configure(f"ip link set {interface} mtu 1500")
    assert port("active_mtu") == "1024"

    cluster.switch.configure(f"ip link set {a.host.port} down")
    watcher.wait_for_output("IBV_EVENT_PORT_ERR")
    assert port("state") == "PORT_DOWN"
    cluster.switch.configure(f"ip link set {a.host.port} up")
    watcher.wait_for_output("IBV_EVENT_PORT_ACTIVE")

    changes = watcher.stdout.count("IBV_EVENT_GID_CHANGE")
    a.host.configure(f"ip address add 198.51.100.1/24 dev {interface}")
    watcher.wait_for(lambda: watcher.stdout.count("IBV_EVENT_GID_CHANGE") > changes)
    assert a.gid_index("198.51.100.1") != a.gid_index(a.ipv4)
