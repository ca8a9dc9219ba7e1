"""Hosts for tests and benchmarks: namespaces on a bridge, which vanish with their maker."""
import os
import socket
import subprocess
import sys

ROCE_PORT = 4791
TOOLS = {**os.environ, "PATH": os.environ["PATH"] + ":/usr/sbin:/sbin"}

SOCKET_MAKER = """
import socket, sys
channel, *shape = map(int, sys.argv[1:])
made = socket.socket(*shape)
socket.send_fds(socket.socket(fileno=channel), [b'.'], [made.fileno()])
"""


class Unavailable(Exception):
    """This machine does not let us make the network."""


class Namespace:
    """A network namespace, kept alive by a process that ends when its input closes."""

    enter: list[str]  # runs the command that follows it inside

    def __init__(self, parent: "Namespace | None" = None) -> None:
        as_root = os.geteuid() == 0
        unshare = ["unshare", "--net", "--mount", "--uts"]
        if parent:
            unshare = parent.enter + unshare
        elif not as_root:
            unshare.append("--map-root-user")
        # /sys shows the interfaces of the namespace that mounted it.
        script = "mount -t sysfs sysfs /sys && ip link set lo up && echo ready && exec cat"
        self.holder = subprocess.Popen([*unshare, "sh", "-c", script], stdin=subprocess.PIPE,
                                       stdout=subprocess.PIPE, stderr=subprocess.STDOUT,
                                       text=True, env=TOOLS)
        assert self.holder.stdout
        if (answer := self.holder.stdout.readline().strip()) != "ready":
            self.close()
            raise Unavailable(f"cannot make a network namespace: {answer}")
        self.enter = ["nsenter", f"--target={self.holder.pid}", "--net", "--mount", "--uts"]
        if not as_root:
            self.enter += ["--user", "--preserve-credentials"]

    def close(self) -> None:
        self.holder.communicate()

    def configure(self, script: str) -> str:
        """Runs shell commands as the namespace's root, and returns their output."""
        done = subprocess.run([*self.enter, "sh", "-ec", script], capture_output=True, text=True,
                              env=TOOLS, timeout=60)
        if done.returncode:
            raise RuntimeError(f"{script}: {done.stderr}")
        return done.stdout

    def make_socket(self, family: int, kind: int, protocol: int = 0) -> socket.socket:
        """A socket that lives in the namespace."""
        ours, theirs = socket.socketpair()
        with ours, theirs:
            numbers = [str(int(n)) for n in (theirs.fileno(), family, kind, protocol)]
            subprocess.run([*self.enter, sys.executable, "-Sc", SOCKET_MAKER, *numbers],
                           pass_fds=[theirs.fileno()], check=True, timeout=60)
            return socket.socket(fileno=socket.recv_fds(ours, 1, 1)[1][0])


class Host(Namespace):
    """A machine whose interface `roce0` is plugged into the switch's port `port`."""

    interface = "roce0"

    def __init__(self, switch: Namespace, number: int, mtu: int) -> None:
        super().__init__(switch)
        self.name, self.port = f"host{number}", f"port{number}"
        self.ipv4, self.ipv6 = f"192.0.2.{number}", f"fd00::{number}"
        self.link_local = f"fe80::ff:fe00:{number}"
        switch.configure(f"""
            ip link add {self.port} mtu {mtu} type veth peer name {self.interface} mtu {mtu} \
                address 02:00:00:00:00:{number:02} netns {self.holder.pid}
            ip link set {self.port} master switch up""")
        self.configure(f"""
            hostname {self.name}
            echo 0 >/proc/sys/net/ipv6/conf/{self.interface}/accept_dad
            ip address add {self.ipv4}/24 dev {self.interface}
            ip address add {self.ipv6}/64 dev {self.interface} nodad
            ip link set {self.interface} up
            until ip address show {self.interface} | grep -q {self.link_local}; do sleep 0.01; done
            """)


class Network:
    """A switch, and the hosts on it."""

    def __init__(self, mtu: int) -> None:
        self.mtu = mtu
        self.hosts: list[Host] = []
        self.switch = Namespace()
        try:
            self.switch.configure(f"ip link add switch mtu {mtu} up type bridge mcast_snooping 0")
        except RuntimeError as error:
            self.close()
            raise Unavailable(f"cannot make a bridge: {error}") from None

    def add_host(self) -> Host:
        self.hosts.append(Host(self.switch, len(self.hosts) + 1, self.mtu))
        return self.hosts[-1]

    def close(self) -> None:
        for namespace in (*self.hosts, self.switch):
            namespace.close()

    def show_single_packets(self) -> None:
        """A veth carries a GSO train as one frame, unless it is told to act like a wire."""
        for host in self.hosts:
            host.configure(f"ethtool -K {host.interface} tx-udp-segmentation off")

    def drop(self, percent: int) -> None:
        """Makes the switch lose that share of RoCE packets, at random."""
        self.show_single_packets()
        self.switch.configure(f"""nft -f - <<END
            flush ruleset
            table bridge loss {{
                chain forward {{
                    type filter hook forward priority 0
                    udp dport {ROCE_PORT} numgen random mod 100 >= {100 - percent} counter drop
                }}
            }}\nEND""")

    def dropped(self) -> int:
        words = self.switch.configure("nft list ruleset").split()
        return int(words[words.index("packets") + 1])
