"""Connections on a network that loses, repeats and reorders, and receivers that cannot keep up."""
import contextlib
import ctypes
import os
import random
import re
import signal
import socket
from pathlib import Path

import pytest

from machines import MIB, TCP_PORT, Peer, make_connection, run_rounds
from network import ROCE_PORT
from roce import Sniffer, is_roce

OPERATIONS = ["send", "write", "read"]
SYS_PIDFD_GETFD = 438


def check_survives_loss(cluster, operation, percent, mebibytes):
    cluster.drop(percent)
    peers = make_connection(cluster.a, cluster.b, operation=operation, size=MIB // 4, psn=0xfff000)
    run_rounds(peers, mebibytes // 4)
    assert cluster.dropped() > mebibytes * 256 * percent / 100 / 2
    assert cluster.a.counters()["retransmissions"] > 0


@pytest.mark.parametrize("operation", OPERATIONS)
def test_100_mib_under_5_percent_loss(cluster, operation):
    check_survives_loss(cluster, operation, 5, 100)


@pytest.mark.slow
@pytest.mark.thorough
@pytest.mark.parametrize("operation", OPERATIONS)
def test_1_gib_under_1_percent_loss(cluster, operation):
    check_survives_loss(cluster, operation, 1, 1024)


def test_atomics_execute_once_under_loss(cluster):
    cluster.drop(5)
    run_rounds(make_connection(cluster.a, cluster.b, operation="add", psn=0xffff00), 200)
    assert cluster.b.counters()["duplicate_request"] > 0


class Shuffler:
    """Passes frames on, but repeats some, and holds some back behind later ones."""

    def __init__(self):
        self.random, self.held, self.output = random.Random(1), [], None

    def __call__(self, frame):
        luck = self.random.random() if is_roce(frame) else 1
        if luck < 0.03:
            self.held.append(frame)
            return
        self.output.send(frame)
        if luck < 0.06:
            self.held.append(frame)
        while self.held and self.random.random() < 0.3:
            self.output.send(self.held.pop())


@pytest.mark.parametrize("operation", [*OPERATIONS, "add"])
def test_duplication_and_reordering(cluster, operation):
    a, b, there, back = cluster.a, cluster.b, Shuffler(), Shuffler()
    for host in cluster.hosts:
        cluster.switch.configure(f"ip link set {host.port} nomaster")
        host.configure(f"ethtool -K {host.interface} tx off")  # whole frames, with their checksums
    from_a = Sniffer(cluster.switch, a.host.port, there, incoming_only=True)
    from_b = Sniffer(cluster.switch, b.host.port, back, incoming_only=True)
    with from_a.socket.dup() as back.output, from_b.socket.dup() as there.output, from_a, from_b:
        run_rounds(make_connection(a, b, operation=operation, size=20000, psn=0xffffe0), 30)
    assert b.counters()["duplicate_request"] > 0 and b.counters()["out_of_sequence"] > 0


def test_a_partition_ends_when_the_retries_run_out(cluster):
    timeout, retries = 16, 3
    initiator, target = make_connection(cluster.a, cluster.b, timeout=timeout, retries=retries)
    run_rounds([initiator, target], 1)
    cluster.drop(100)
    before = cluster.b.counters()["local_ack_timeout_err"]
    target.start(1)
    output = target.process.wait(check=False).stdout
    waited = float(re.search(r"transport retry counter exceeded after (\S+) s", output)[1])
    # The specification lets each wait be up to four times what the attribute says.
    assert 1 <= waited / (4.096e-6 * 2**timeout * (retries + 1)) < 4
    assert cluster.b.counters()["local_ack_timeout_err"] - before == retries + 1


def limit_socket_buffers(process, size):
    """As on a machine whose net.core.rmem_max is `size`, which no namespace can change."""
    pidfd = os.pidfd_open(process.pid)
    for link in Path(f"/proc/{process.pid}/fd").iterdir():
        with contextlib.suppress(FileNotFoundError):
            if not os.readlink(link).startswith("socket:"):
                continue
            fd = ctypes.CDLL(None).syscall(SYS_PIDFD_GETFD, pidfd, int(link.name), 0)
            if fd < 0 and link.exists():
                pytest.skip("may not reach into another process")
            if fd < 0:
                continue
            with socket.socket(fileno=fd) as borrowed:
                if borrowed.type == socket.SOCK_DGRAM and borrowed.family != socket.AF_UNIX:
                    borrowed.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, size)
    os.close(pidfd)


def overruns(machine):
    return int(machine.host.configure("awk '/^Udp: [0-9]/ {print $6}' /proc/net/snmp"))


@pytest.mark.parametrize("operation", OPERATIONS)
def test_eight_senders_into_one_small_socket_buffer(cluster, operation):
    machines = [cluster.b, *(cluster.add_machine() for _ in range(7))]
    sink_reads = operation == "read"
    sink = Peer(cluster.a, operation=operation, connections=8, target=not sink_reads)
    sources = [Peer(machine, operation=operation, target=sink_reads) for machine in machines]
    limit_socket_buffers(sink.process, 208 << 9)  # the kernel doubles it
    sink.connect([source.cards[0] for source in sources])
    for source, card in zip(sources, sink.cards):
        source.connect([card])
    run_rounds([sink, *sources], 32)
    assert overruns(cluster.a) > 0


def run_hundreds_of_qps_into_small_buffers(a, b, program):
    command = [program, "-F", "-N", "-q", 200, "-n", 10, "-u", 16, "-x", a.gid_index(a.ipv4)]
    server = a.start(*command)
    server.wait_for_listener(TCP_PORT)
    limit_socket_buffers(server, 208 << 9)
    server.send_signal(signal.SIGSTOP)
    client = b.start(*command, a.ipv4)
    client.wait_for(lambda: b.host.configure(f"ss -Hun --all sport = {ROCE_PORT}"))
    limit_socket_buffers(client, 208 << 9)
    server.send_signal(signal.SIGCONT)
    client.wait()
    server.wait()


@pytest.mark.parametrize("program", ["ib_write_bw", "ib_read_bw"])
def test_hundreds_of_qps_into_one_small_socket_buffer(cluster, program):
    a, b = cluster.a, cluster.b
    # A receiver that happens to keep up loses nothing, and that run shows nothing.
    for _ in range(10):
        run_hundreds_of_qps_into_small_buffers(a, b, program)
        if overruns(a) + overruns(b) > 0:
            break
    assert overruns(a) + overruns(b) > 0


def test_a_slow_interface_holds_the_sender_back(cluster):
    a = cluster.a
    try:
        a.host.configure(f"tc qdisc add dev {a.host.interface} root tbf "
                         "rate 400mbit burst 100k limit 50m")
    except RuntimeError:
        pytest.skip("the kernel cannot limit an interface's rate")
    cluster.pair("ib_write_bw", "-c", "UC", "-F", "-n", 200, "-x", a.gid_index(a.ipv4), "-b")
    assert a.counters()["port_xmit_packets"] >= 200 * 16
    assert a.counters()["port_xmit_discards"] == 0
