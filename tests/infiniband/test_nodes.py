"""Nodes are hosts of their own, on either link layer: those of --node, and network namespaces."""
import contextlib
import json
import shutil

import pytest

from fabrics import ROOT
from machines import Machine
from network import Network
from processes import wait_until
from puppet import Puppet

LAYERS = ["default", "infiniband"]
LISTENING = "rdma_cm LISTEN: ok"
RPING = ["rping", "-V", "-C", 5, "-S", 30000]


@pytest.fixture(params=LAYERS, ids=["roce", "infiniband"])
def fabric(make_fabric, request):
    return make_fabric(request.param)


def on(node):
    return {"env": {"SOFTHCA_NODE": node} if node else {}}


def listen(fabric, node, address="0.0.0.0"):
    server = fabric.start(*RPING, "-s", "-a", address, options=["--log", "calls"], **on(node))
    server.wait_for_output(LISTENING)
    return server


def dial(fabric, node, address, check=True):
    return fabric.run(*RPING, "-c", "-a", address, check=check, **on(node))


def is_rejected(client):
    return client.returncode != 0 and "RDMA_CM_EVENT_REJECTED, error 8" in client.stderr


def puppets(fabric, *options, env=None):
    """The requester is on node a, and the responder on node b."""
    return Puppet(fabric, "--node", "a", *options, env={"PEER_NODE": "b", **(env or {})})


def test_each_node_has_its_own_guids_and_keeps_them(fabric, make_fabric):
    def guids(where, node):
        listing = where.run("ibv_devices", options=["--devices", 2], **on(node)).stdout
        return listing.split()[-3::2]

    first = [guids(fabric, node) for node in (None, "a", "b")]
    assert len({guid for pair in first for guid in pair}) == 6
    assert guids(make_fabric(fabric.mode), "B") == first[2]


def test_nodes_have_ports_of_their_own(fabric):
    servers = {node: listen(fabric, node) for node in ("a", "b")}
    assert is_rejected(dial(fabric, "c", "127.0.0.1", check=False))
    dial(fabric, "c", "b")
    servers["b"].wait()
    assert servers["a"].returncode is None
    dial(fabric, None, fabric.nodes()["a"]["addresses"][0])
    servers["a"].wait()
    for node in "a", "b":
        assert fabric.counters(node=node)["sent_bytes"] >= 2 * 5 * 30000


def test_nobody_listens_on_another_node(fabric):
    fabric.run("true", **on("a"))
    own_server = listen(fabric, "b")
    assert is_rejected(dial(fabric, "b", "a", check=False))
    assert own_server.returncode is None


def test_a_listener_on_loopback_is_only_its_nodes(fabric):
    server = listen(fabric, "a", "127.0.0.1")
    assert is_rejected(dial(fabric, "b", "a", check=False))
    dial(fabric, "a", "127.0.0.1")
    server.wait()


def test_the_address_of_another_node_cannot_be_bound(fabric):
    fabric.run("true", **on("a"))
    server = fabric.run(*RPING, "-s", "-a", "a", check=False, **on("b"))
    assert "Cannot assign requested address" in server.stderr


def test_each_side_counts_its_own_traffic(fabric):
    assert puppets(fabric).do("write write write read") == ["success"] * 4
    a, b = fabric.counters(node="a"), fabric.counters(node="b")
    assert (a["port_xmit_bytes"], a["port_rcv_bytes"]) == (3 * 65536, 65536)
    assert (b["port_xmit_bytes"], b["port_rcv_bytes"]) == (65536, 3 * 65536)
    everything = json.loads(fabric.softhca("counters", "--json").stdout)
    assert everything["softhca0"]["port_rcv_bytes"] == 4 * 65536
    assert everything["nodes"]["b"]["softhca0"] == b
    assert "softhca0 on b\n" in fabric.softhca("counters").stdout


def test_ps_and_top_show_nodes(fabric):
    puppet = puppets(fabric)
    listing = json.loads(fabric.softhca("ps", "--json").stdout)
    assert {process["pid"]: process["node"] for process in listing["processes"]} == {
        puppet.pid: "a", puppet.peer_pid: "b"}
    text = fabric.softhca("ps").stdout
    places = [text.index(words) for words in (
        "node a  127.2.0.1", f"pid {puppet.pid} ", "node b  127.2.1.1", f"pid {puppet.peer_pid} ")]
    assert places == sorted(places)
    assert ("at LID 3" in text) == (fabric.mode == "infiniband")
    rows = fabric.softhca("top", "--count", 1, "--interval", 0.01).stdout.splitlines()
    assert {row.split()[0]: row.split()[-1] for row in rows} == {
        "PID": "NODE", str(puppet.pid): "a", str(puppet.peer_pid): "b"}


@pytest.mark.parametrize("side", ["b", "B", "a", "127.2.1.1"])
def test_a_node_is_cut_off(fabric, side):
    puppet = puppets(fabric)
    fabric.run("true", **on("c"))
    fabric.softhca("fault", "partition=c")
    assert puppet.do("write") == ["success"]
    fabric.softhca("fault", f"partition={side}")
    assert puppet.do("write") == ["transport retry counter exceeded"]


def test_a_healed_node_goes_on_and_other_rules_stay(fabric):
    puppet = puppets(fabric, env={"TIMEOUT": "17"})
    fabric.softhca("fault", "partition=b", "error=rem_op_err,node=a,op=read")
    puppet.process.popen.stdin.write(b"write\n")
    puppet.process.popen.stdin.flush()
    wait_until(lambda: fabric.counters(node="a")["injected_faults"], "a lost packet")
    fabric.softhca("fault", "clear,node=b")
    assert puppet.do("read") == ["success"]  # the answer to the write
    puppet.process.wait_for_output("remote operation error")


def test_a_rule_for_one_node_spares_the_others(fabric):
    puppet = puppets(fabric)
    fabric.softhca("fault", "error=rem_op_err,node=b")
    assert puppet.do("write") == ["success"]
    fabric.softhca("fault", "port-down,node=a")
    assert puppet.do("event") == ["port error"]
    assert "PORT_ACTIVE" in fabric.run("ibv_devinfo", **on("b")).stdout
    assert "PORT_DOWN" in fabric.run("ibv_devinfo", **on("a")).stdout


@pytest.mark.parametrize("command", [
    ["fault", "partition=nonesuch"], ["fault", "drop,node=nonesuch"],
    ["counters", "--node", "nonesuch"]])
def test_an_unknown_node_is_named(fabric, command):
    puppets(fabric)
    process = fabric.softhca(*command, check=False)
    assert process.returncode == 1 and "no node 'nonesuch'" in process.stderr


@pytest.mark.parametrize("name", ["7", "10.0.0.1", "a b", "a/b", "a\r", "x" * 64])
def test_a_bad_name_is_refused(make_fabric, name):
    process = make_fabric().run("true", options=["--node", name], check=False)
    assert process.returncode == 2 and "expected a name of at most 63" in process.stderr


@pytest.mark.unsanitized
def test_64_nodes_talk(fabric):
    script = """
        for i in $(seq 64); do
            softhca run --node n$i --log calls rdma_server >out$i 2>log$i &
        done
        for i in $(seq 64); do
            until grep -q 'LISTEN: ok' log$i; do sleep 0.01; done
        done
        for i in $(seq 64); do
            softhca run --node n$i rdma_client -s $(address n$((i % 64 + 1))) || exit
        done
        wait"""
    find = """address() { softhca ps | awk -v n=$1 '$1 == "node" && $2 == n { print $3 }'; }"""
    fabric.spawn("bash", "-c", find + script).wait()
    nodes = json.loads(fabric.softhca("counters", "--json").stdout)["nodes"]
    assert [nodes[f"n{i}"]["softhca0"]["received_messages"] for i in range(1, 65)] == [2] * 64


@pytest.mark.unsanitized
def test_a_deserted_node_makes_room(fabric):
    puppet = puppets(fabric)
    fabric.spawn("sh", "-c", "for i in $(seq 260); do softhca run --node n$i true || exit; done") \
        .wait()
    nodes = fabric.nodes()
    assert len(nodes) == 254 and {"a", "b", "n260"} <= set(nodes) and "n1" not in nodes
    assert puppet.do("write") == ["success"]
    server = listen(fabric, "n260")
    dial(fabric, "n259", "n260")
    server.wait()


def test_the_example_loses_a_node_and_heals_it(fabric):
    shutil.copytree(ROOT / "examples/cluster", fabric.directory / "cluster")
    layer = fabric.environment.get("SOFTHCA_LINK_LAYER", "roce")
    run = fabric.spawn("cluster/run.sh", env={"SOFTHCA_LINK_LAYER": layer}).wait()
    assert run.stdout.splitlines() == [
        "first record: beta ok gamma ok", "second record: beta ok gamma LOST",
        "third record: beta ok gamma LOST", "reconnect: beta ok gamma ok",
        "verify: beta ok gamma ok"]


@pytest.fixture(params=["roce", "infiniband"])
def containers(build, request):
    """Two namespaces that share a fabric, and have no --net."""
    with contextlib.ExitStack() as stack:
        network = stack.enter_context(contextlib.closing(Network(mtu=1500)))
        machines = [stack.enter_context(contextlib.closing(Machine(build, network.add_host())))
                    for _ in range(2)]
        for machine in machines:
            del machine.environment["SOFTHCA_NET"]
            machine.environment.update(SOFTHCA_FABRIC=str(machines[0].path),
                                       SOFTHCA_LINK_LAYER=request.param)
        yield machines


@pytest.mark.parametrize("family, wildcard", [("ipv4", "0.0.0.0"), ("ipv6", "::")])
def test_containers_connect_by_their_addresses(containers, family, wildcard):
    one, two = containers
    servers = listen(one, None, wildcard), listen(two, None, getattr(two, family))
    dial(one, None, getattr(two, family))
    dial(two, None, getattr(one, family))
    for server in servers:
        server.wait()
    assert {name: node["addresses"][0] for name, node in one.nodes().items()} == {
        "host1": one.ipv4, "host2": two.ipv4}
    assert one.counters(node="host2")["cm_received_messages"] >= 3
    assert one.received_from_network() == 0


def test_named_containers_keep_their_addresses(containers):
    one, two = containers
    server = listen(one, "server")
    dial(two, "client", one.ipv4)
    server.wait()
    assert set(one.nodes()) == {"server", "client"}


def test_an_address_of_no_node_is_explained(containers):
    client = dial(containers[0], None, "192.0.2.99", check=False)
    assert "RDMA_CM_EVENT_ADDR_ERROR" in client.stderr
    assert "cannot reach 192.0.2.99" in client.stderr
