"""Machines that run programs under `softhca run --net`, and the connections between them."""
import contextlib
import ipaddress
import re
import subprocess
from pathlib import Path

from fabrics import Fabric
from network import Network
from processes import GROUP, IS_ROOT, USER

MIB = 1 << 20
TCP_PORT = 18515  # where perftest and the ping-pongs listen


def gid_of(address):
    return address if ":" in address else f"::ffff:{address}"


class Machine(Fabric):
    """A fabric inside a host's namespaces. Its programs have no privilege there."""

    def __init__(self, build, host):
        super().__init__(build)
        self.host = host
        self.ipv4, self.ipv6, self.link_local = host.ipv4, host.ipv6, host.link_local
        self.environment["SOFTHCA_NET"] = host.interface

    def spawn(self, *command, **arguments):
        humble = (["setpriv", f"--reuid={USER}", f"--regid={GROUP}", "--clear-groups"] if IS_ROOT
                  else ["setpriv", "--bounding-set=-all"])
        return super().spawn(*self.host.enter, f"--wd={self.directory}", *humble, *command,
                             as_user=False, **arguments)

    def gid_index(self, address):
        wanted = ipaddress.ip_address(gid_of(address))
        entries = re.findall(r"GID\[ *(\d+)\]:\s+(\S+), RoCE v2",
                             self.run("ibv_devinfo", "-v").stdout)
        return next(int(index) for index, gid in entries if ipaddress.ip_address(gid) == wanted)

    def start_listener(self, *command, **arguments):
        """Starts a server of the connection manager, and returns once it listens."""
        server = self.start(*command, options=["--log", "calls"], **arguments)
        server.wait_for_output("takes requests from the network")
        return server

    def received_from_network(self):
        """How many datagrams the kernel has handed to this machine's UDP sockets."""
        tables = Path(f"/proc/{self.host.holder.pid}/net")
        ipv4 = re.search(r"^Udp: (\d+)", (tables / "snmp").read_text(), re.M)
        ipv6 = re.search(r"Udp6InDatagrams\s+(\d+)", (tables / "snmp6").read_text())
        return int(ipv4[1]) + int(ipv6[1])


@contextlib.contextmanager
def lone_machine(build):
    """A machine with addresses of the test's own, whose programs run without --net."""
    with contextlib.closing(Network(mtu=1500)) as network, \
            contextlib.closing(Machine(build, network.add_host())) as machine:
        del machine.environment["SOFTHCA_NET"]
        yield machine


class Cluster(Network):
    """Starts with two machines, `a` and `b`."""

    def __init__(self, build):
        super().__init__(mtu=9000)
        self.build = build
        self.machines = contextlib.ExitStack()
        self.a, self.b = self.add_machine(), self.add_machine()

    def add_machine(self):
        return self.machines.enter_context(contextlib.closing(Machine(self.build, self.add_host())))

    def close(self):
        try:
            self.machines.close()
        finally:
            super().close()

    def pair(self, *command):
        """Runs a program's server on `a` and its client on `b`, and returns the client."""
        server = self.a.start(*command)
        server.wait_for_listener(TCP_PORT)
        client = self.b.start(*command, self.a.ipv4).wait(check=False)
        assert client.returncode == 0, f"{client}\n\nits server: {server}"
        server.wait()
        return client


class Peer:
    """A running tests/programs/net_peer. Keywords become its options."""

    def __init__(self, machine, address=None, options=(), target=False, connections=1, **keywords):
        words = [f"--{name.replace('_', '-')}={value}" for name, value in keywords.items()]
        self.process = machine.start(
            "net_peer", f"--address={gid_of(address or machine.ipv4)}", *words,
            f"--connections={connections}", *(["--target"] if target else []),
            options=options, stdin=subprocess.PIPE)
        self.process.wait_for(lambda: self.process.stdout.count("\n") >= connections)
        self.cards = self.process.stdout.splitlines()
        assert "failed" not in self.process.stdout, self.process
        self.qpn, _, self.buffer, self.rkey = map(int, self.cards[0].split()[1:])
        self.batches = 0

    def say(self, line):
        self.process.popen.stdin.write(f"{line}\n".encode())
        self.process.popen.stdin.flush()

    def connect(self, cards):
        self.say("\n".join(cards))
        self.process.wait_for_output("connected")

    def start(self, rounds):
        self.batches += 1
        self.say(rounds)

    def finish(self):
        self.process.wait_for(lambda: self.process.stdout.count("ok\n") == self.batches)


def connect(initiator, target):
    initiator.connect(target.cards)
    target.connect(initiator.cards)
    return [initiator, target]


def make_connection(source, destination, **keywords):
    return connect(Peer(source, **keywords), Peer(destination, target=True, **keywords))


def run_rounds(peers, rounds):
    """A round is 16 messages, of 64 KiB unless the peers were told otherwise, all checked."""
    for peer in peers:
        peer.start(rounds)
    for peer in peers:
        peer.finish()
