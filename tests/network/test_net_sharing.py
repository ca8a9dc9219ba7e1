"""Many processes on one port 4791, and what happens when it cannot be had."""
import signal
import socket
from pathlib import Path

import pytest

from machines import Machine, Peer, connect, make_connection, run_rounds
from network import ROCE_PORT
from processes import wait_until


def test_processes_come_and_go_without_disturbing_the_others(cluster):
    def newcomer():
        return make_connection(cluster.a, cluster.b, operation="write", size=8192)

    connections = [newcomer() for _ in range(5)]
    for turn in range(6):
        victim = connections.pop(turn % 3)
        busy = [peer for connection in connections for peer in connection]
        for peer in victim + busy:
            peer.start(100)
        for peer in victim:
            peer.process.send_signal(signal.SIGKILL)
        connections.append(newcomer())
        run_rounds(connections[-1], 10)
        for peer in busy:
            peer.finish()


def test_stopped_processes_hold_up_nobody(cluster):
    a, b = cluster.a, cluster.b
    doomed = [Peer(a) for _ in range(2)]
    stopped = [make_connection(b, a) for _ in range(4)]
    running = make_connection(b, a)
    server = a.start_listener("rping", "-s", "-P", "-V")
    for _, target in stopped:
        target.process.send_signal(signal.SIGSTOP)
    for peer in doomed:  # the kernel moves the two running processes' sockets into their places
        peer.process.close()
    a.processes = [process for process in a.processes if process.popen.returncode is None]

    run_rounds(running, 20)
    run_rounds(make_connection(b, a), 20)
    for _ in range(5):
        b.run("rping", "-c", "-a", a.ipv4, "-C", 5, "-V")
    assert server.returncode is None

    for connection in stopped:
        connection[1].process.send_signal(signal.SIGCONT)
        run_rounds(connection, 5)


def test_a_packet_that_reaches_the_wrong_process_is_passed_on(cluster):
    a, b = cluster.a, cluster.b
    a.host.configure("ip link set lo down")  # no probes, so a moved socket stays lost
    first = Peer(a)
    others = [Peer(a) for _ in range(3)]
    connections = [make_connection(b, a, operation=operation) for operation in ("write", "read")]
    for peer in first, others[0]:
        peer.process.send_signal(signal.SIGKILL)
        peer.process.wait(check=False)
    for _ in range(2):
        Peer(a)  # takes an index that one of the connections believes to be its own
    for connection in connections:
        run_rounds(connection, 10)
    assert a.counters()["passed_on_packets"] > 0


def test_a_process_that_exits_passes_on_what_it_has_not_read(cluster):
    a, b = cluster.a, cluster.b
    a.host.configure("ip link set lo down")
    first = Peer(a)
    owner, remote = make_connection(a, b, size=8, timeout=0)  # nothing is ever sent again
    first.process.send_signal(signal.SIGKILL)
    first.process.wait(check=False)
    bystander = Peer(a)  # takes the index that the owner believes to be its own
    bystander.connect(bystander.cards)
    for peer in bystander, owner:
        peer.process.send_signal(signal.SIGSTOP)
    remote.start(1)
    wait_until(lambda: b.counters()["port_xmit_packets"], "the first request to leave")
    bystander.process.popen.stdin.close()
    bystander.process.send_signal(signal.SIGCONT)
    bystander.process.wait()
    assert a.counters()["passed_on_packets"] == 1
    owner.process.send_signal(signal.SIGCONT)
    owner.start(1)
    for peer in owner, remote:
        peer.finish()


def test_each_listener_gets_its_own_requests(cluster):
    ports = range(7000, 7004)
    servers = [cluster.a.start_listener("rping", "-s", "-p", port, "-C", 5) for port in ports]
    for port, server in zip(ports, servers):
        cluster.b.run("rping", "-c", "-a", cluster.a.ipv4, "-p", port, "-C", 5)
        server.wait()


def test_forked_children_leave_their_parents_traffic_alone(cluster):
    cluster.a.run("fork_client", options=["--link", "udp"])
    counters = cluster.a.counters()
    assert counters["sent_bytes"] > 0 and counters["direct_bytes"] == 0
    assert cluster.a.received_from_network() > 0


def test_64_processes_that_start_at_once(cluster):
    index = cluster.a.gid_index(cluster.a.ipv4)
    commands = [["ibv_rc_pingpong", "-c", "-e", "-n", 20, "-g", index, "-p", 20000 + number]
                for number in range(64)]
    servers = [cluster.a.start(*command) for command in commands]
    for server, command in zip(servers, commands):
        server.wait_for_listener(command[-1])
    for process in [cluster.b.start(*command, cluster.a.ipv4) for command in commands] + servers:
        assert "20 iters" in process.wait().stdout


def test_a_process_without_net_is_out_of_the_networks_reach(cluster):
    a, b, offline = cluster.a, cluster.b, {"SOFTHCA_NET": ""}
    Peer(a)  # holds the port, and could pass packets on
    listener = a.start("stdbuf", "-oL", "rping", "-s", "-d", "-p", 7000, env=offline)
    listener.wait_for_output("rdma_listen")
    assert "REJECTED" in b.run("rping", "-c", "-a", a.ipv4, "-p", 7000, check=False).stderr

    del a.environment["SOFTHCA_NET"]
    _, sender = connect(Peer(a), Peer(b, target=True, timeout=10))
    sender.start(1)
    assert "retry counter exceeded" in sender.process.wait(check=False).stdout
    wait_until(lambda: a.counters()["no_receiver"], "the packets to be dropped")
    assert a.counters()["passed_on_packets"] == a.counters()["received_messages"] == 0


def test_another_program_on_the_port_is_reported(cluster):
    with cluster.a.host.make_socket(socket.AF_INET, socket.SOCK_DGRAM) as holder:
        holder.bind(("0.0.0.0", ROCE_PORT))
        refused = cluster.a.run("ibv_rc_pingpong", "-g", 0, check=False)
    assert refused.returncode > 0
    assert "UDP port 4791" in refused.stderr and "ss -" in refused.stderr


def test_another_fabric_on_the_port_is_reported_and_unharmed(cluster):
    connection = make_connection(cluster.b, cluster.a)
    rival = Machine(cluster.build, cluster.a.host)
    cluster.machines.callback(rival.close)
    assert "UDP port 4791" in rival.run("ibv_rc_pingpong", "-g", 0, check=False).stderr
    run_rounds(connection, 5)


@pytest.mark.parametrize("options, complaint", [
    (["--net", "absent0"], "absent0"),
    (["--net", "much-too-long-a-name"], "name of a network interface"),
    (["--link", "udp"], "--net"),
])
def test_bad_settings_are_explained(cluster, options, complaint):
    del cluster.a.environment["SOFTHCA_NET"]
    refused = cluster.a.run("ibv_devinfo", options=options, check=False)
    assert refused.returncode > 0 and complaint in refused.stderr


def test_without_net_no_socket_is_opened_and_other_hosts_are_out_of_reach(cluster):
    a = cluster.a
    del a.environment["SOFTHCA_NET"]
    lonely = Peer(a, target=True, timeout=8)
    lonely.say(Peer(cluster.b).cards[0])
    for table in "udp", "udp6", "tcp", "tcp6", "raw", "raw6", "packet":
        assert len(Path(f"/proc/{a.host.holder.pid}/net/{table}").read_text().splitlines()) == 1
    lonely.start(1)
    assert "--net" in lonely.process.wait(check=False).stderr
    assert "--net" in a.run("rping", "-c", "-a", cluster.b.ipv4, check=False).stderr
    assert cluster.b.received_from_network() == 0


@pytest.mark.parametrize("trap", ["file", "socket"])
@pytest.mark.parametrize("net", ["", "roce0"], ids=["local", "network"])
def test_what_takes_the_number_of_a_socket_or_a_capture_is_left_alone(cluster, trap, net):
    cluster.a.run("path_cases", f"{trap}_takes_our_numbers", env={"SOFTHCA_NET": net},
                  options=["--pcap", "all.pcap", "--link", "udp" if net else "ring"])


def test_acks_come_before_the_disconnect_over_udp(cluster):
    cluster.a.run("rdma_cm_cases", "acks_come_before_the_disconnect", options=["--link", "udp"])
    assert cluster.a.received_from_network() > 100


def test_a_librarys_destructor_still_has_its_connections(cluster):
    cluster.b.start_listener("rping", "-s", "-P", "-p", 7471)
    client = cluster.a.run("rdma_cm_cases", "destructor_of_a_library", env={
        "PLUGIN": str(cluster.build.directory / "libplugin.so"), "SERVER": cluster.b.ipv4})
    assert client.stdout == "connected\n" * 2
