"""softhca against Linux's Soft-RoCE, in both roles. One guest serves every test."""
import contextlib
import os
import socket
from pathlib import Path

import pytest

from machines import TCP_PORT, Cluster
from network import TOOLS, Unavailable
from processes import TIMEOUT, Process

RXE_VM = Path(__file__).resolve().parent / "rxe-vm"
KERNEL = Path(os.environ.get("XDG_CACHE_HOME", Path.home() / ".cache"), "rxe-vm/vmlinux")
GUEST_IPV4, GUEST_IPV6, CONTROL_PORT = "192.0.2.100", "fd00::100", 7777
GUEST_GID_INDEX = {"ipv4": 1, "ipv6": 2}

# Runs each command that arrives, and says when the test on the line before it first holds.
AGENT = f"""
ip address add {GUEST_IPV6}/64 dev eth0 nodad
exec <>/dev/tcp/$1/{CONTROL_PORT} >&0 2>&0
while read -r is_ready && read -r command; do
    timeout {TIMEOUT // 2} $command </dev/null &
    until eval "$is_ready" >/dev/null || ! kill -0 $!; do sleep 0.1; done
    echo; echo ready
    wait $!
    echo -e "\\nstatus $?"
done
"""
LISTENS_ON_TCP = f"grep -q ':{TCP_PORT:04X} [0:]* 0A' /proc/net/tcp*"
LISTENS_ON_CM = "rdma resource show cm_id | grep LISTEN"


class Guest:
    ipv4, ipv6 = GUEST_IPV4, GUEST_IPV6

    def __init__(self, connection):
        connection.settimeout(TIMEOUT)
        self.connection, self.lines = connection, connection.makefile(errors="replace")
        self.output, self.is_busy = "", False

    def read_until(self, start):
        for line in self.lines:
            if line.startswith(start):
                return line
            self.output += line
        raise AssertionError(f"the guest has gone:\n{self.output}")

    def start(self, command, is_ready="true"):
        if self.is_busy:  # with what a failed test left
            self.read_until("status")
        self.output, self.is_busy = "", True
        self.connection.sendall(f"{is_ready}\n{command}\n".encode())
        self.read_until("ready")

    def wait(self):
        status, self.is_busy = self.read_until("status"), False
        assert status == "status 0\n", self.output
        return self.output


@pytest.fixture(scope="module")
def ends(build):
    if not KERNEL.exists():  # it is fetched on first use, which no namespace of ours could do
        with contextlib.closing(Process([RXE_VM, "--", "true"])) as first_boot:
            first_boot.wait(timeout=900)
    with contextlib.ExitStack() as stack:
        try:
            cluster = stack.enter_context(contextlib.closing(Cluster(build)))
            cluster.switch.configure(
                f"ip tuntap add tap0 mode tap; ip link set tap0 mtu {cluster.mtu} master switch up")
        except (Unavailable, RuntimeError) as reason:
            pytest.skip(str(reason))
        ours = cluster.a
        control = stack.enter_context(ours.host.make_socket(socket.AF_INET, socket.SOCK_STREAM))
        control.bind((ours.ipv4, CONTROL_PORT))
        control.listen()
        control.settimeout(TIMEOUT)
        stack.enter_context(contextlib.closing(Process(
            [*cluster.switch.enter, RXE_VM, "--tap", "tap0", "--addr", f"{GUEST_IPV4}/24", "--",
             "bash", "-c", AGENT, "agent", ours.ipv4],
            env={**TOOLS, "RXE_VM_MTU": str(cluster.mtu), "RXE_VM_TIMEOUT": "1500"})))
        yield ours, Guest(stack.enter_context(control.accept()[0]))
        counters = ours.counters()
        assert (counters["icrc_errors"], counters["port_rcv_errors"]) == (0, 0)


roles = pytest.mark.parametrize("role", ["server", "client"])


@roles
@pytest.mark.parametrize("program, family", [
    ("ibv_rc_pingpong -c -e -n 50 -s 20000 -g", "ipv4"),
    ("ibv_rc_pingpong -c -e -n 50 -s 20000 -m 4096 -g", "ipv6"),
    ("ibv_uc_pingpong -c -e -n 50 -g", "ipv4"),
    ("ibv_ud_pingpong -c -e -n 50 -g", "ipv4"),
    ("ib_write_bw -F -n 100 -x", "ipv4"),
    ("ib_read_bw -F -n 100 -x", "ipv4"),
    ("ib_atomic_bw -F -n 200 -x", "ipv4"),
])
def test_verbs_program(ends, role, program, family):
    ours, guest = ends
    our_command = [*program.split(), ours.gid_index(getattr(ours, family))]
    its_command = f"{program} {GUEST_GID_INDEX[family]}"
    before = ours.counters()["port_rcv_packets"]
    if role == "server":
        process = ours.start(*our_command)
        process.wait_for_listener(TCP_PORT)
        guest.start(f"{its_command} {ours.ipv4}")
    else:
        guest.start(its_command, LISTENS_ON_TCP)
        process = ours.start(*our_command, guest.ipv4)
    assert "invalid" not in guest.wait() + process.wait().stdout
    assert ours.counters()["port_rcv_packets"] >= before + 50


@roles
@pytest.mark.parametrize("family", ["ipv4", "ipv6"])
def test_rping(ends, role, family):
    ours, guest = ends
    common = f"-C 10 -S 10000 -V -a {getattr(ours if role == 'server' else guest, family)}"
    before = ours.counters()["received_messages"]
    if role == "server":
        process = ours.start_listener("rping", "-s", *common.split())
        guest.start(f"rping -c {common}")
    else:
        guest.start(f"rping -s {common}", LISTENS_ON_CM)
        process = ours.start("rping", "-c", *common.split())
    guest.wait()
    process.wait()
    assert ours.counters()["received_messages"] == before + 20


@pytest.mark.parametrize("role", ["receiver", "sender"])
def test_mckey(ends, role):
    ours, guest = ends
    common = "mckey -m 239.1.2.3 -C 10 -b"
    if role == "receiver":
        process = ours.start("stdbuf", "-oL", *common.split(), ours.ipv4)
        process.wait_for_output("joined")
        guest.start(f"{common} {guest.ipv4} -s")
    else:
        guest.start(f"{common} {guest.ipv4}", "grep 030201EF /proc/net/igmp")
        process = ours.start(*common.split(), ours.ipv4, "-s")
    assert "test complete" in guest.wait() and "test complete" in process.wait().stdout
