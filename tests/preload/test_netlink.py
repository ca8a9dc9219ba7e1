"""RDMA netlink, as iproute2's rdma reads it."""
import errno
import json
import signal
import subprocess

import pytest

from processes import free_port, wait_until
from puppet import Puppet

DEVICE = "/sys/class/infiniband/softhca0"


def rdma(fabric, words, options=()):
    """Some releases print a list for each device."""
    rows = json.loads(fabric.run("rdma", "-j", *words.split(), options=options).stdout)
    return [row for item in rows for row in (item if isinstance(item, list) else [item])]


def read(fabric, name):
    return fabric.run("cat", f"{DEVICE}/{name}").stdout.strip()


def test_devices_and_links_agree_with_sysfs(fabric):
    devices = rdma(fabric, "dev", ["--devices", 2])
    assert [(row["ifindex"], row["ifname"]) for row in devices] == [(0, "softhca0"),
                                                                    (1, "softhca1")]
    assert (devices[0]["node_guid"], devices[0]["fw"], devices[0]["node_type"]) == (
        read(fabric, "node_guid"), read(fabric, "fw_ver"), "ca")
    interface = read(fabric, "ports/1/gid_attrs/ndevs/3")
    assert fabric.run("rdma", "link").stdout.split() == (
        f"link softhca0/1 state ACTIVE physical_state LINK_UP netdev {interface}".split())


def test_an_infiniband_link_has_its_lids(make_fabric):
    fabric = make_fabric("infiniband")
    [link] = rdma(fabric, "link")
    assert link["lid"] == int(read(fabric, "ports/1/lid"), 16) > 0
    assert link["sm_lid"] == int(read(fabric, "ports/1/sm_lid"), 16)
    assert link["subnet_prefix"] == "fe80:0000:0000:0000"


def test_faults_show_in_netlink_and_in_sysfs(fabric):
    Puppet(fabric)
    fabric.softhca("fault", "port-down")
    assert rdma(fabric, "link")[0]["state"] == "DOWN"
    assert read(fabric, "ports/1/state") == "1: DOWN"
    fabric.softhca("fault", "device-removal")
    assert rdma(fabric, "dev") == []
    assert fabric.run("ls", "/sys/class/infiniband", check=False).stdout == ""


def test_resources_agree_with_ps_even_of_a_stopped_process(fabric):
    puppet = Puppet(fabric)
    puppet.process.send_signal(signal.SIGSTOP)
    processes = json.loads(fabric.softhca("ps", "--json").stdout)["processes"]
    qps, regions, cqs, srqs, pds = (rdma(fabric, f"resource show {kind}")
                                    for kind in ("qp", "mr", "cq", "srq", "pd"))

    assert {(qp["pid"], qp["lqpn"], qp["rqpn"], qp["type"], qp["state"]) for qp in qps} == {
        (puppet.pid, puppet.qpn, puppet.peer_qpn, "RC", "RTS"),
        (puppet.peer_pid, puppet.peer_qpn, puppet.qpn, "RC", "RTS")}
    assert sorted((region["pid"], region["mrlen"]) for region in regions) == sorted(
        (process["pid"], region["length"]) for process in processes
        for region in process["regions"])
    assert sorted((cq["pid"], cq["cqe"]) for cq in cqs) == sorted(
        (process["pid"], cq["depth"]) for process in processes for cq in process["cqs"])
    assert sum(cq["users"] for cq in cqs) == 2 * len(qps)
    assert {pd["pdn"]: (pd["pid"], pd["users"]) for pd in pds} == {
        qp["pdn"]: (qp["pid"], sum(user["pdn"] == qp["pdn"] for user in qps + regions + srqs))
        for qp in qps}

    [summary] = rdma(fabric, "resource")
    assert [summary[kind] for kind in ("qp", "mr", "cq", "pd", "ctx")] == [
        2, len(regions), len(cqs), 2, 2]
    assert [qp["pid"] for qp in rdma(fabric, f"resource show qp lqpn {puppet.qpn}")] == [puppet.pid]
    assert rdma(fabric, "resource show qp", ["--node", "elsewhere"]) == []
    assert [row["qp"] for row in rdma(fabric, "resource", ["--devices", 2])] == [2, 0]


# Each line of input is a statement to execute.
OBEY = """
import os, sys
from pyverbs.device import Context
from pyverbs.pd import PD
from pyverbs.cq import CQ
from pyverbs.srq import SRQ, SrqAttr, SrqInitAttr
for line in sys.stdin:
    exec(line)
    print("done", flush=True)
"""


@pytest.mark.unsanitized
def test_objects_come_and_go(fabric):
    program = fabric.start("/usr/bin/python3", "-c", OBEY, stdin=subprocess.PIPE)

    def counts_after(statement):
        done = program.stdout.count("done")
        program.popen.stdin.write(statement.encode() + b"\n")
        program.popen.stdin.flush()
        program.wait_for(lambda: program.stdout.count("done") > done)
        [summary] = rdma(fabric, "resource")
        return [summary[kind] for kind in ("ctx", "pd", "cq", "srq")]

    assert counts_after("c = Context(name='softhca0'); a = PD(c); cq = CQ(c, 1)") == [1, 1, 1, 0]
    assert counts_after("b = PD(c); SRQ(b, SrqInitAttr(SrqAttr())).close(); a.close()") == [
        1, 1, 1, 0]
    assert counts_after("a = PD(c); srq = SRQ(a, SrqInitAttr(SrqAttr()))") == [1, 2, 1, 1]
    [srq] = rdma(fabric, "resource show srq")
    assert [pd["pdn"] for pd in rdma(fabric, "resource show pd") if pd["users"]] == [srq["pdn"]]
    assert counts_after("os.fork() or (PD(c), b.close(), os._exit(0)); assert not os.wait()[1]"
                        ) == [1, 2, 1, 1]
    assert counts_after("c.close()") == [0, 0, 0, 0]


def test_an_srq_names_its_qps(fabric):
    port = free_port()
    fabric.start("ibv_srq_pingpong", "-g", 0, "-q", 3, "-p", port).wait_for_listener(port)
    [srq] = rdma(fabric, "resource show srq")
    qps = [qp["lqpn"] for qp in rdma(fabric, "resource show qp")]
    assert len(qps) == 3 and sorted(map(int, srq["lqpn"])) == sorted(qps)


def test_cm_ids_follow_a_connection(fabric):
    def ids():
        return {(row["pid"], row["state"]): row for row in rdma(fabric, "resource show cm_id")}

    server = fabric.start("rping", "-s", "-P", "-p", 7000)
    server.wait_for(lambda: list(ids()) == [(server.pid, "LISTEN")])
    client = fabric.start("rping", "-c", "-a", "127.0.0.1", "-p", 7000, "-C", 10_000_000)
    client.wait_for(lambda: ids().get((server.pid, "CONNECT"), {}).get("lqpn"))
    client.send_signal(signal.SIGSTOP)

    found = ids()
    near, far = found[client.pid, "CONNECT"], found[server.pid, "CONNECT"]
    assert (near["dst-addr"], near["ps"], near["qp-type"]) == ("127.0.0.1:7000", "TCP", "RC")
    assert (far["src-addr"], far["dst-addr"]) == (near["dst-addr"], near["src-addr"])
    assert {qp["lqpn"] for qp in rdma(fabric, "resource show qp")} == {near["lqpn"], far["lqpn"]}
    client.close()
    wait_until(lambda: not any(state == "CONNECT" for _, state in ids()), "the disconnection")


def test_statistics_are_the_hardware_counters(fabric):
    fabric.pair(["ibv_rc_pingpong", "-g", 0, "-n", 50, "-p", "{port}"],
                env={"SOFTHCA_FAULT": "drop,nth=20", "SOFTHCA_TIME_SCALE": "0.1"})
    [row] = rdma(fabric, "statistic show")
    files = fabric.run("sh", "-c", f"cd {DEVICE}/ports/1/hw_counters && grep . *").stdout.split()
    assert row == {"ifname": "softhca0", "port": 1,
                   **{name: int(value) for name, value in (line.split(":") for line in files)}}
    assert row["roce_adp_retrans"] > 0
    assert rdma(fabric, "statistic qp show") == []


def test_a_change_is_refused(fabric):
    refused = fabric.run("rdma", "dev", "set", "softhca0", "name", "other", check=False)
    assert refused.returncode and "not supported" in refused.stderr


SOCKET_CALLS = """
import errno, os, select, socket, struct
link = socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, 20)
link.bind((77, 0))
assert link.getsockname() == (77, 0)
def request(command, flags=1, body=b""):
    return struct.pack("IHHII", 16 + len(body), 5 << 10 | command, flags, 9, 0) + body
def is_readable():
    return bool(select.select([link], [], [], 0)[0])
def fails_with(number, call, *arguments):
    try:
        call(*arguments)
    except OSError as error:
        return error.errno == number

assert not is_readable() and fails_with(errno.EAGAIN, link.recv, 99, socket.MSG_DONTWAIT)
link.sendmsg([request(1, 0x301)[:5], request(1, 0x301)[5:]])
size = link.recv_into(bytearray(1), 1, socket.MSG_PEEK | socket.MSG_TRUNC)
device, sender = link.recvfrom(999)
assert (len(device), sender) == (size, (0, 0)) and b"softhca0" in device
assert struct.unpack("IHHII", device[:16]) == (size, 5 << 10 | 1, 2, 9, 77)
if not os.fork():
    link.send(request(6))
    os._exit(link.recv(999)[4] != 6)
assert not os.wait()[1] and is_readable()
assert link.recvmsg(4)[2] == socket.MSG_TRUNC and not is_readable()

for bad in (request(1), request(999), request(5, body=struct.pack("HHI", 8, 1, 7)),
            request(5, body=struct.pack("HHI", 99, 1, 0))):
    os.write(link.fileno(), bad)
    print(-struct.unpack("i", os.read(link.fileno(), 999)[16:20])[0])
link.send(request(1)[:15])
assert not is_readable()
assert fails_with(errno.ENOBUFS, lambda: [link.send(request(6) * 100) for _ in range(50)])
"""


def test_the_socket_behaves_as_the_kernels(fabric):
    assert fabric.run("python3", "-c", SOCKET_CALLS).stdout.split() == [str(errno.EINVAL)] * 4
