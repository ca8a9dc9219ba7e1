"""Which addresses a host's device has, what a bind makes of them, and where paths may lead."""
import errno
import re
import subprocess

import pytest

from machines import gid_of
from processes import wait_until
from puppet import Puppet

DEVICE = "softhca0"
NO_DEVICE = "none"
TAKEN, TAKEN_BY_WILDCARD = str(errno.EADDRINUSE), str(errno.EADDRNOTAVAIL)
PORT_FILES = "/sys/class/infiniband/softhca0/ports/1"


@pytest.fixture
def lone(cluster):
    """A machine whose programs run without --net."""
    del cluster.a.environment["SOFTHCA_NET"]
    return cluster.a


def add_interface(machine, name, *addresses):
    machine.host.configure(f"ip link add {name} type veth peer name {name}-peer\n"
                           f"ip link set {name} up\n" +
                           "".join(f"ip address add {one} dev {name}\n" for one in addresses))


def bind(machine, *addresses, options=()):
    """One process binds to one port at each address, and stays. Returns the outcomes."""
    process = machine.start("rdma_cm_cases", "bind_each", options=options, stdin=subprocess.PIPE)
    process.popen.stdin.write("".join(f"{one}\n" for one in addresses).encode())
    process.popen.stdin.flush()
    process.wait_for(lambda: process.stdout.count("\n") == len(addresses))
    return process.stdout.split()


@pytest.mark.parametrize("address, outcome", [
    ("127.0.0.1", NO_DEVICE), ("127.0.0.2", NO_DEVICE), ("::1", NO_DEVICE), ("0.0.0.0", NO_DEVICE),
    ("192.0.2.1", DEVICE), ("198.51.100.1", DEVICE), ("127.1.0.1", "softhca1"),
    ("203.0.113.77", errno.EADDRNOTAVAIL), ("fe80::ff:fe00:1%roce0", DEVICE),
    ("fe80::ff:fe00:1", errno.EINVAL), ("fe80::ff:fe00:1%lo", errno.ENODEV),
])
def test_the_device_that_a_bind_gives(lone, address, outcome):
    add_interface(lone, "other", "198.51.100.1/24")
    assert bind(lone, address, options=["--devices", 2]) == [str(outcome)]


def test_only_addresses_that_other_hosts_can_reach_are_advertised(cluster):
    add_interface(cluster.a, "other", "198.51.100.1/24")
    assert bind(cluster.a, "198.51.100.1", cluster.a.ipv4) == [NO_DEVICE, DEVICE]


def test_loopback_is_the_devices_address_where_there_is_no_other(lone):
    lone.host.configure(f"ip link del {lone.host.interface}")
    assert bind(lone, "127.0.0.1") == [DEVICE]


@pytest.mark.parametrize("first, second, outcome", [
    ("192.0.2.1", "192.0.2.1", TAKEN), ("192.0.2.1", "fd00::1", DEVICE),
    ("0.0.0.0", "192.0.2.1", TAKEN_BY_WILDCARD), ("192.0.2.1", "0.0.0.0", TAKEN_BY_WILDCARD),
    ("0.0.0.0", "0.0.0.0", TAKEN_BY_WILDCARD), ("127.0.0.1", "127.0.0.1", TAKEN_BY_WILDCARD),
    ("::", "192.0.2.1", TAKEN_BY_WILDCARD),
])
@pytest.mark.parametrize("processes", [1, 2])
def test_two_binds_to_a_port(lone, first, second, outcome, processes):
    outcomes = (bind(lone, first, second) if processes == 1 else
                bind(lone, first) + bind(lone, second))
    assert outcomes[1] == outcome


@pytest.mark.parametrize("lesser", ["fe80::5/64", "fd01::5/64", "169.254.1.1/16"])
def test_an_interface_with_ipv4_is_preferred_to_earlier_ones(lone, lesser):
    lone.host.configure(f"ip address flush dev {lone.host.interface}\n"
                        f"ip address add {lesser} dev {lone.host.interface}")
    add_interface(lone, "later", "198.51.100.1/24")
    assert lone.gid_index("198.51.100.1") == 3
    assert lone.run("cat", f"{PORT_FILES}/gid_attrs/ndevs/3").stdout == "later\n"


def change_address(machine, how):
    machine.host.configure(f"ip address del {machine.ipv4}/24 dev {machine.host.interface}")
    if how == "interface":
        add_interface(machine, "later", "198.51.100.1/24")
    elif how == "address":
        machine.host.configure(f"ip address add 198.51.100.1/24 dev {machine.host.interface}")


@pytest.mark.parametrize("how, dialled", [
    ("address", "127.0.0.1"), ("address", "198.51.100.1"), ("interface", "198.51.100.1"),
    ("loss", "127.0.0.1")])
def test_a_listener_outlives_the_hosts_address(lone, how, dialled):
    server = lone.start("rping", "-s", "-V", "-C", 3, options=["--log", "calls"])
    server.wait_for_output("rdma_cm LISTEN: ok")
    change_address(lone, how)
    lone.run("rping", "-c", "-V", "-C", 3, "-a", dialled)
    server.wait()


def test_a_connection_outlives_the_hosts_address(lone):
    puppet = Puppet(lone)
    change_address(lone, "address")
    assert puppet.do("event send write read") == ["GID table change"] + ["success"] * 3


def aim(machine, source, dgid, **arguments):
    """Returns the errno of ibv_create_ah. ibv_modify_qp must agree."""
    env = {"INDEX": str(machine.gid_index(source)), "DGID": gid_of(dgid)}
    of_qp, of_ah = machine.run("path_cases", "aim", env=env, **arguments).stdout.split()
    assert of_qp == of_ah
    return int(of_ah)


@pytest.mark.parametrize("source, dgid, error", [
    ("ipv4", "192.0.2.2", 0), ("ipv6", "fd00::2", 0), ("link_local", "fe80::ff:fe00:2", 0),
    ("ipv4", "fd00::2", errno.EINVAL), ("ipv6", "192.0.2.2", errno.EINVAL),
    ("ipv4", "fd00::1", errno.EINVAL),
    ("ipv4", "203.0.113.77", errno.ENETUNREACH), ("ipv6", "2001:db8::1", errno.ENETUNREACH),
])
def test_a_dgid_needs_the_right_family_and_a_route(cluster, source, dgid, error):
    assert aim(cluster.a, getattr(cluster.a, source), dgid) == error


def test_a_route_makes_an_address_reachable(cluster):
    a = cluster.a
    client = a.run("rping", "-c", "-a", "203.0.113.77", check=False)
    assert f"RDMA_CM_EVENT_ADDR_ERROR, error -{errno.ENETUNREACH}" in client.stderr
    a.host.configure(f"ip route add default via {cluster.b.ipv4}")
    assert aim(a, a.ipv4, "203.0.113.77") == 0


def test_containers_that_share_a_fabric_need_no_route(lone):
    assert aim(lone, lone.ipv4, "203.0.113.77") == 0
    assert aim(lone, lone.ipv4, "fd00::2") == errno.EINVAL


def test_a_hop_limit_of_1_crosses_a_router(cluster):
    a, b = cluster.a, cluster.b
    cluster.switch.configure("""
        ip address add 192.0.2.254/24 dev switch
        ip address add 198.51.100.254/24 dev switch
        echo 1 >/proc/sys/net/ipv4/ip_forward
        echo 0 >/proc/sys/net/ipv4/conf/all/send_redirects
        echo 0 >/proc/sys/net/ipv4/conf/switch/send_redirects""")
    b.host.configure(f"""
        ip address del {b.ipv4}/24 dev {b.host.interface}
        ip address add 198.51.100.2/24 dev {b.host.interface}
        ip route add default via 198.51.100.254""")
    a.host.configure("ip route add default via 192.0.2.254")
    assert "10 iters" in cluster.pair("ibv_rc_pingpong", "-e", "-g", 3, "-n", 10).stdout


def test_sysfs_follows_the_interface(cluster):
    a = cluster.a
    watch = f"""
import ctypes, sys
verbs = ctypes.CDLL(None)
verbs.ibv_get_device_list.restype = ctypes.POINTER(ctypes.c_void_p)
verbs.ibv_open_device.restype = ctypes.c_void_p
context = verbs.ibv_open_device(ctypes.c_void_p(verbs.ibv_get_device_list(None)[0]))
verbs.ibv_create_cq(ctypes.c_void_p(context), 1, None, None, 0)
for _ in sys.stdin:
    print(open("{PORT_FILES}/state").read(), end="", flush=True)
"""
    watcher = a.start("python3", "-c", watch, stdin=subprocess.PIPE)

    def shows(state):
        watcher.popen.stdin.write(b"\n")
        watcher.popen.stdin.flush()
        return re.search(rf"{state}\n$", watcher.stdout)

    wait_until(lambda: shows("ACTIVE"), "the port to be active")
    cluster.switch.configure(f"ip link set {a.host.port} down")
    wait_until(lambda: shows("DOWN"), "the port to go down", timeout=20)
    assert a.run("cat", f"{PORT_FILES}/counters/link_downed").stdout == "1\n"
