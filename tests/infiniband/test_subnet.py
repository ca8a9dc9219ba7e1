"""An InfiniBand fabric that manages itself: its settings, its explanations and its captures."""
import collections
import re
import subprocess
import zlib

import pytest

from puppet import Puppet


@pytest.fixture
def fabric(make_fabric):
    return make_fabric("infiniband")


def port_of(fabric, *options):
    report = fabric.run("ibv_devinfo", "-v", options=options).stdout
    return dict(re.findall(r"^\s*([^:\n]+):[ \t]+(.*)$", report, re.M))


def test_ports_are_active_with_lids_and_gids_made_of_guids(fabric):
    ports = [port_of(fabric, "--node", node) for node in ("a", "b", "a")]
    assert [port["port_lid"] for port in ports] == ["2", "3", "2"]
    for port in ports:
        assert (port["link_layer"], port["state"]) == ("InfiniBand", "PORT_ACTIVE (4)")
        assert (port["sm_lid"], port["pkey_tbl_len"]) == ("1", "128")
        assert port["GID[  0]"] == "fe80:0000:0000:0000:" + port["node_guid"]


@pytest.mark.parametrize("running, asked", [("infiniband", "roce"), ("roce", "InfiniBand")])
def test_a_fabric_has_one_link_layer_while_it_is_in_use(make_fabric, running, asked):
    fabric = make_fabric()
    puppet = Puppet(fabric, "--link-layer", running)
    words = f"is in use with {running}, not {asked.lower()}; give --link-layer {running}"
    by_command = fabric.run("ibv_devinfo", options=["--link-layer", asked], check=False)
    by_library = fabric.spawn("mistakes", "none", env={
        "SOFTHCA_LINK_LAYER": asked,
        "LD_PRELOAD": f"{fabric.environment.get('LD_PRELOAD', '')} {fabric.build.library}",
    }).wait(check=False)
    for process in by_command, by_library:
        assert process.returncode == 1 and process.stderr.count(words) == 1, process
    puppet.finish()
    fabric.run("mistakes", "none", options=["--link-layer", asked])


def test_a_subnet_keeps_its_kind_of_manager_while_it_is_in_use(fabric):
    assert port_of(fabric)["state"] == "PORT_ACTIVE (4)"
    holder = fabric.start("stdbuf", "-oL", "ibv_asyncwatch", options=["--sm", "external"])
    holder.wait_for_output("async event FD")
    waiting = port_of(fabric)
    assert (waiting["state"], waiting["port_lid"]) == ("PORT_INIT (2)", "0")
    refused = fabric.run("true", options=["--sm", "internal"], check=False)
    assert refused.returncode == 1 and "is in use with --sm external" in refused.stderr
    holder.close()
    assert port_of(fabric)["state"] == "PORT_ACTIVE (4)"


@pytest.mark.parametrize("options, words", [
    ("--link-layer ethernet", "expected roce or infiniband"),
    ("--link-layer infiniband --sm opensm", "expected internal or external"),
    ("--sm external", "--sm needs --link-layer infiniband"),
    ("--link-layer infiniband --net lo", "cannot go with --link-layer infiniband"),
    ("--node a --net lo", "--net cannot go with --node"),
])
def test_bad_settings(make_fabric, options, words):
    process = make_fabric().run("true", options=options.split(), check=False)
    assert process.returncode == 2 and words in process.stderr


@pytest.mark.parametrize("mistake, explanation", [
    ("wrong_lid", r"retries exceeded: no port has LID 77"),
    ("lid_of_another_port", r"its port has LID 3, but our dlid is 2"),
    ("peer_has_wrong_lid", r"its dlid is 77, but our port has LID 3"),
    ("wrong_gid_with_lid", r"dgid \S+ is not a GID of the port with LID 3"),
    ("wrong_pkey", r"P_Key 0xffff, and the QP has 0x0000: a pkey_index names an empty entry"),
    ("wrong_qpn", r"there is no QP 0x42 in this fabric"),
    ("wrong_psn", r"its rq_psn is 0, and our sq_psn 0x500"),
    ("datagram_to_wrong_lid", r"a message is lost: no port has LID 77"),
    ("datagram_with_wrong_pkey", r"dropped a message: a packet had P_Key 0x0000"),
])
def test_a_mistake_is_explained(fabric, mistake, explanation):
    fabric.run("true", options=["--node", "other"])
    process = fabric.start("mistakes", mistake)
    process.wait_for(lambda: re.search(explanation, process.stderr))
    assert process.stderr.count("\n") == 1


def test_a_port_without_a_manager_is_explained(fabric):
    process = fabric.run("mistakes", "wrong_lid", options=["--sm", "external"])
    assert "our port is in INIT, and no subnet manager has made it active" in process.stderr
    client = fabric.run("rping", "-c", "-a", "127.0.0.1", options=["--sm", "external"], check=False)
    assert "RDMA_CM_EVENT_ROUTE_ERROR" in client.stderr
    assert "our port is not active; with --sm external, start opensm" in client.stderr


def dissect(capture, *fields):
    output = subprocess.run(["tshark", "-r", capture, "-T", "fields",
                             *(f"-e{field}" for field in fields)],
                            capture_output=True, text=True, check=True).stdout
    return [tuple(line.split("\t")) for line in output.splitlines()]


def test_tshark_decodes_a_capture(fabric):
    capture = fabric.directory / "subnet.pcap"
    server = fabric.start("rping", "-s", "-C", 1, "-S", 5000, "-a", "0.0.0.0",
                          options=["--node", "a", "--pcap", capture, "--log", "calls"])
    server.wait_for_output("rdma_cm LISTEN: ok")
    fabric.run("rping", "-c", "-C", 1, "-S", 5000, "-a", "a",
               options=["--node", "b", "--pcap", capture])
    server.wait()
    rows = dissect(capture, "infiniband.lrh.slid", "infiniband.lrh.dlid", "_ws.col.Info",
                   "_ws.malformed", "infiniband.pathrecord.dlid")
    assert not any(row[3] for row in rows)
    seen = collections.Counter((*row[:2], re.sub(r" *QP=.*", "", row[2]).strip()) for row in rows)
    for packet in [("3", "2", "CM: ConnectRequest"), ("2", "3", "CM: ConnectReply"),
                   ("2", "3", "RC RDMA Read Request"), ("3", "2", "RC RDMA Read Response First"),
                   ("2", "3", "RC RDMA Write Last")]:
        assert seen[packet] == 1, seen
    assert [row[:2] for row in rows if row[4]] == [("3", "1"), ("1", "3")]
    assert [int(row[4], 0) for row in rows if row[4]] == [0, 2]


@pytest.mark.parametrize("grh", [[], ["-g", 0]], ids=["local", "global"])
def test_captured_packets_have_their_lengths_and_invariant_crcs(fabric, grh):
    capture = fabric.directory / "subnet.pcap"
    fabric.pair(["ibv_ud_pingpong", "-n", 1, "-s", 61, "-l", 4, *grh, "-p", "{port}"],
                nodes="ab", options=["--pcap", capture])
    rows = dissect(capture, "infiniband.lrh.sl", "infiniband.lrh.pktlen", "infiniband.grh.sgid")
    size = 8 + 40 * bool(grh) + 12 + 8 + 64 + 4
    assert [(int(sl, 0), int(words), bool(gid)) for sl, words, gid in rows] \
        == [(4, size // 4, bool(grh))] * 2

    packet = bytearray(capture.read_bytes()[-size - 2:-2])
    bth = 48 if grh else 8
    packet[0] |= 0xf0
    packet[bth + 4] = 0xff
    if grh:
        packet[:8] = b"\xff" * 8
        packet[8:12] = b"\x6f\xff\xff\xff"
        packet[15] = 0xff
    assert zlib.crc32(packet[:-4]).to_bytes(4, "little") == packet[-4:]


def test_a_capture_of_the_other_link_layer_is_started_afresh(make_fabric):
    fabric = make_fabric()
    for layer in "roce", "infiniband":
        fabric.run("mistakes", "none", options=["--link-layer", layer, "--pcap", "same.pcap"])
    assert set(dissect(fabric.directory / "same.pcap", "infiniband.lrh.dlid")) == {("2",)}
