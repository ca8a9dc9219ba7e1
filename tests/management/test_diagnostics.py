"""Debian's infiniband-diags, unmodified, under each manager."""
import contextlib
import re
import subprocess

import pytest

from fabrics import Fabric
from subnets import PATIENCE, Subnet, fields

MANAGERS = ["internal", "external"]


@contextlib.contextmanager
def running_subnet(build, manager, nodes="ab"):
    with contextlib.closing(Fabric(build, "infiniband")) as fabric:
        subnet = Subnet(fabric, manager, nodes)
        if manager == "external":
            subnet.start_opensm()
        subnet.a, subnet.b = (subnet.lid(node) for node in nodes[:2])
        subnet.switch = int(re.search(r" lid (\d+)", subnet.tool(nodes[0], "ibswitches"))[1])
        yield subnet
        assert manager == "internal" or not subnet.errors()


@pytest.fixture(scope="module", params=[
    pytest.param(manager, marks=pytest.mark.xdist_group(manager)) for manager in MANAGERS])
def quiet(build, request):
    """One subnet for all the tests that change nothing."""
    with running_subnet(build, request.param) as subnet:
        yield subnet


@pytest.fixture(params=MANAGERS)
def subnet(build, request):
    with running_subnet(build, request.param) as made:
        yield made


def test_a_port_describes_itself(quiet):
    status = quiet.run("a", "ibstat").stdout
    for line in ("State: Active", "Physical state: LinkUp", "Rate: 100", f"Base lid: {quiet.a}",
                 f"Port GUID: {quiet.guid('a')}", "Link layer: InfiniBand"):
        assert f"\t{line}\n" in status
    assert f"LID start {quiet.b:#x} end" in quiet.tool("a", "ibaddr", "-G", quiet.guid("b"))
    assert "100 Gb/sec (4X EDR)" in quiet.run("a", "ibstatus").stdout


def test_the_manager_is_found(quiet):
    lid = int(quiet.read("a", "sm_lid"), 16)
    assert re.search(rf"sm lid {lid} .* SMINFO_MASTER", quiet.tool("a", "sminfo"))
    assert re.findall(r"EndPortLid\.+(\d+)", quiet.tool("a", "saquery", "-s")) == [str(lid)]
    assert fields(quiet.tool("a", "saquery", "SMIR"))["SMState"] == "3"


def test_an_agent_is_reached_by_lid_and_by_any_route(quiet):
    for address in ([quiet.b], ["-D", "0,1,2"], ["-c", quiet.switch, "0,2"],
                    ["-G", quiet.guid("b")]):
        assert quiet.tool("a", "smpquery", "nodedesc", *address).endswith(".b softhca0\n")
    assert quiet.tool("a", "smpquery", "-D", "nodedesc", "0").endswith(".a softhca0\n")
    switch = fields(quiet.tool("b", "smpquery", "-D", "nodeinfo", "0,1"))
    assert (switch["NodeType"], switch["NumPorts"], switch["LocalPort"]) == ("Switch", "254", "2")


def test_the_agents_attributes(quiet):
    port = fields(quiet.tool("a", "smpquery", "portinfo", quiet.b))
    assert (port["Lid"], port["LinkState"], port["NeighborMTU"]) == (str(quiet.b), "Active", "4096")
    assert fields(quiet.tool("a", "smpquery", "portinfo", quiet.switch, 9))["LinkState"] == "Down"
    top = fields(quiet.tool("a", "smpquery", "switchinfo", quiet.switch))["LinearFdbTop"]
    assert int(top) >= max(quiet.a, quiet.b)
    assert "0: 0xffff 0x0000" in quiet.tool("a", "smpquery", "pkeys", quiet.b)
    assert "|".join([" 0"] * 16) in quiet.tool("a", "smpquery", "sl2vl", quiet.b)


def test_the_topology(quiet):
    topology = quiet.tool("a", "ibnetdiscover")
    assert f'"b softhca0" lid {quiet.b} 4xEDR' in topology
    assert {"a", "b"} <= set(re.findall(r'"(\w+) softhca0"', quiet.tool("a", "ibhosts")))
    assert re.search(r'2\[  \] ==\( 4X +25.78125 Gbps Active/ +LinkUp\)==>.*"b softhca0"',
                     quiet.tool("a", "iblinkinfo"))
    assert f"{quiet.b:#06x} 002 : " in quiet.tool("a", "ibroute", quiet.switch)
    trace = quiet.tool("a", "ibtracert", quiet.a, quiet.b)
    assert re.findall(r'"(.*)"', trace) == ["a softhca0", "softhca switch"] + 2 * ["b softhca0"]
    assert " 0 bad nodes found" in quiet.tool("a", "ibqueryerrors")


def test_the_administrators_records(quiet):
    def ask(*arguments):
        return quiet.tool("a", "saquery", *arguments)

    assert fields(ask("NR", quiet.b))["port_guid"] == quiet.guid("b")
    assert ask("-L", "b softhca0").strip() == str(quiet.b)
    assert fields(ask("PIR", f"{quiet.b}/1"))["LinkState"] == "Active"
    ports = quiet.run("a", "saquery", *PATIENCE, "PIR", quiet.switch).stdout  # in 92 segments
    assert ports.count("PortInfoRecord dump") == 255
    path = fields(ask("--src-to-dst", f"{quiet.a}:{quiet.b}"))
    assert (path["dlid"], path["pkey"], path["mtu"], path["rate"]) == (
        str(quiet.b), "0xFFFF", "0x85", "0x90")
    assert fields(ask("--src-to-dst", f"{quiet.a}:{quiet.b}", "--mtu", "0x44"))["mtu"] == "0x83"
    link = fields(ask("LR", f"{quiet.switch}/2"))
    assert (link["ToLID"], link["ToPort"]) == (str(quiet.b), "1")
    assert fields(ask("-g"))["MGID"] == "ff12:401b:ffff::ffff:ffff"
    assert f"\t{quiet.b}\t2\n" in ask("LFTR", f"{quiet.switch}/0")
    assert fields(ask("GIR", f"{quiet.b}/0"))["GUID 0"] == quiet.guid("b")
    assert "0xffff 0x0000" in ask("--smkey", 1, "PKTR", f"{quiet.b}/1/0")
    assert fields(ask("SWIR"))["LinearFDBCap"] == "0xC000"
    assert fields(ask("-c"))["Class version"] == "2"
    assert ask("SR") == ask("IIR") == ""
    assert "SL2VLTableRecord" in ask("SL2VL", quiet.switch)
    assert quiet.opensm or ask("VLAR") == ""


def test_ibping(subnet):
    server = subnet.start("b", "ibping", "-S")
    server.wait_for(lambda: "1 received" in subnet.run("a", "ibping", "-c", 1, "-f", *PATIENCE,
                                                       subnet.b, check=False).stdout)
    assert "500 received, 0% packet loss" in subnet.tool("a", "ibping", "-f", "-c", 500, subnet.b)


def test_perfquery_shows_real_traffic_and_resets(subnet):
    subnet.fabric.pair(["ibv_ud_pingpong", "-p", "{port}", "-n", 100, "-s", 1000], nodes="ba")
    for arguments in ([subnet.b], ["-x", subnet.b], ["-x", subnet.switch, 2]):
        counters = fields(subnet.tool("a", "perfquery", *arguments))
        assert (counters["PortRcvData"], counters["PortXmitPkts"]) == ("25000", "100")
    subnet.tool("a", "perfquery", "-R", subnet.b, 1, 0x1000)
    counters = fields(subnet.tool("a", "perfquery", subnet.b))
    assert (counters["PortXmitData"], counters["PortRcvData"]) == ("0", "25000")
    assert fields(subnet.tool("a", "perfquery", subnet.switch, 2))["PortRcvData"] == "25000"


def test_ibportstate_takes_a_link_down_and_up(subnet):
    watcher = subnet.start("b", "stdbuf", "-oL", "ibv_asyncwatch")
    watcher.wait_for_output("async event FD")
    subnet.tool("a", "ibportstate", subnet.switch, 2, "disable")
    watcher.wait_for_output("IBV_EVENT_PORT_ERR")
    assert (subnet.read("b", "state"), subnet.read("b", "phys_state")) == ("1: DOWN", "2: Polling")
    assert '"b softhca0"' not in subnet.tool("a", "ibhosts")
    if subnet.opensm:
        subnet.opensm.wait_for(lambda: subnet.sweeps() > 1)
    subnet.tool("a", "ibportstate", subnet.switch, 2, "enable")
    watcher.wait_for_output("IBV_EVENT_PORT_ACTIVE")
    subnet.await_state("b")
    if subnet.opensm:
        subnet.opensm.wait_for(lambda: subnet.sweeps() > 2)
    assert "Peer PortInfo" in subnet.tool("a", "ibportstate", subnet.switch, 2, "query")
    errors = subnet.run("a", "ibqueryerrors", *PATIENCE, check=False).stdout
    assert f"GUID {int(subnet.guid('b'), 16):#x} port 1: [LinkDownedCounter == 1]" in errors


def test_perftest_joins_its_group_through_umad(subnet):
    client = subnet.fabric.pair(["ib_send_lat", "-p", "{port}", "-c", "UD", "-g", "-n", 20, "-F"],
                                nodes="ba")[1]
    assert "MGID" in client.stdout
    assert subnet.fabric.counters(node="b")["multicast_rcv_packets"] >= 20


def test_64_nodes_are_discovered(build):
    nodes = [f"node{number}" for number in range(64)]
    with contextlib.closing(Fabric(build, "infiniband")) as fabric:
        subnet = Subnet(fabric, "external", [])
        fabric.spawn("sh", "-ec", 'for node; do softhca run --node $node ibv_devices; done', "-",
                     *nodes).wait()
        subnet.start_opensm(node=nodes[0])
        assert not subnet.errors()
        for manager in "external", "internal":
            fabric.environment["SOFTHCA_SM"] = manager
            topology = subnet.tool(nodes[1], "ibnetdiscover")
            found = dict(re.findall(r'"(\w+) softhca0" lid (\d+) 4xEDR', topology))
            assert sorted(found) == sorted(nodes) and len(set(found.values()) - {"0"}) == 64
            assert subnet.tool(nodes[2], "saquery", "-p").count("PathRecord dump") == 65 * 65
            subnet.opensm.close()


def test_requests_and_answers_are_captured(make_fabric):
    subnet = Subnet(make_fabric("infiniband"), "internal")
    capture = subnet.fabric.directory / "management.pcap"
    subnet.tool("a", "smpquery", "-D", "nodeinfo", "0,1,2", options=["--pcap", capture])
    lines = subprocess.check_output(["tshark", "-r", capture], text=True, stderr=subprocess.DEVNULL)
    assert re.findall(r"QP=(\w+) (\S+)", lines) == [("0x000000", "SubnGet(NodeInfo)"),
                                                    ("0x000000", "SubnGetResp(NodeInfo)")]


def test_a_node_that_is_cut_off_neither_answers_nor_asks(make_fabric):
    subnet = Subnet(make_fabric("infiniband"), "internal")
    holder = subnet.start("a", "stdbuf", "-oL", "ibv_asyncwatch")
    holder.wait_for_output("async event FD")
    subnet.fabric.softhca("fault", "partition=b")
    for node, lid in ("a", 3), ("b", 1):
        assert subnet.run(node, "smpquery", "-t", 20, "nodedesc", lid, check=False).returncode
    assert "b softhca0" in subnet.tool("b", "smpquery", "-D", "nodedesc", 0)
    assert "softhca switch" in subnet.tool("a", "smpquery", "nodedesc", 1)
    subnet.fabric.softhca("fault", "clear")
    assert "b softhca0" in subnet.tool("a", "smpquery", "nodedesc", 3)


def test_a_group_ends_with_the_programs_that_joined_it(make_fabric):
    subnet = Subnet(make_fabric("infiniband"), "internal")
    members = [subnet.start(node, "stdbuf", "-oL", "mckey", "-m", "239.1.2.3", "-b", address)
               for node, address in (("a", "127.2.0.1"), ("b", "127.2.1.1"))]
    for member in members:
        member.wait_for_output("mlid 0xc001")
    assert re.search(r"0xc001 +x x ", subnet.tool("a", "ibroute", "-M", 1))
    assert "0xc001\t0x0006" in subnet.tool("a", "saquery", "MFTR")
    for remaining in 1, 0:
        members.pop().close()
        listing = subnet.tool("a", "saquery", "--smkey", 1, "MCMR", "--mlid", "0xc001")
        assert listing.count("MCMember Record dump") == remaining
    assert "0xc001" not in subnet.tool("a", "ibroute", "-M", 1)
