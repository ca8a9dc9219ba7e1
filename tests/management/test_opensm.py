"""Debian's OpenSM as the manager: what it sets, and what programs see of that."""
import json
import re
import signal

import pytest

from processes import free_port
from puppet import Puppet
from subnets import PORT, Subnet, fields

IS_SM = 2


@pytest.fixture
def subnet(make_fabric):
    return Subnet(make_fabric("infiniband"), "external", "abcd")


def watch(subnet, node):
    watcher = subnet.start(node, "stdbuf", "-oL", "ibv_asyncwatch")
    watcher.wait_for_output("async event FD")
    return watcher


def await_events(watcher, *names, after=0):
    """Returns where the output now ends."""
    watcher.wait_for(lambda: all(f"IBV_EVENT_{name} " in watcher.stdout[after:] for name in names))
    return len(watcher.stdout)


def test_ports_wait_for_it_and_programs_hear_what_it_sets(subnet):
    watcher = watch(subnet, "a")
    assert (subnet.read("a", "state"), subnet.lid("a")) == ("2: INIT", 0)
    subnet.start_opensm("-l", "2")
    seen = await_events(watcher, "LID_CHANGE", "SM_CHANGE", "PORT_ACTIVE")
    assert (subnet.read("a", "lid_mask_count"), subnet.lid("a") % 4) == ("2", 0)
    assert "b softhca0" in subnet.tool("a", "smpquery", "nodedesc", subnet.lid("b") + 3)
    subnet.fabric.pair(["ibv_rc_pingpong", "-p", "{port}", "-n", 10], nodes="ab")
    subnet.opensm.close()
    partitions = subnet.write_partitions("Default=0x7fff : ALL=full; extra=0x5 : {a}=full;")
    subnet.start_opensm("-l", "2", "-P", partitions, "--subnet_prefix", "0xfec0000000000007",
                        node="d")
    await_events(watcher, "SM_CHANGE", "CLIENT_REREGISTER", "PKEY_CHANGE", "GID_CHANGE", after=seen)
    assert subnet.read("a", "gids/0") == "fec0:0000:0000:0007:" + subnet.guids["a"]
    assert "PORT_ERR" not in watcher.stdout
    assert int(subnet.read("a", "sm_lid"), 16) == subnet.lid("d")
    assert subnet.read("a", "pkeys/1") == "0x8005"
    assert not subnet.errors()


def test_a_new_node_is_brought_up_by_a_trap(subnet):
    subnet.start_opensm()
    subnet.await_state("newcomer")
    assert "num:128 (Link state change)" in subnet.log.read_text()
    assert not subnet.errors()


def test_a_second_manager_is_noticed_by_a_trap_and_takes_over_when_the_first_dies(subnet):
    options = subnet.fabric.directory / "opensm.conf"
    options.write_text("sminfo_polling_timeout 200\n")
    first = subnet.start_opensm("-p", "9")
    second = subnet.start_opensm("-p", "1", "-F", options, node="d", wait=False)
    second.wait_for(lambda: "Entering STANDBY state" in subnet.log.read_text())
    second.wait_for(lambda: subnet.tool("a", "saquery", "-s").count("EndPortLid") == 2)
    assert "num:144" in subnet.log.read_text() and not subnet.errors()
    first.close()
    second.wait_for(lambda: int(subnet.read("a", "sm_lid"), 16) == subnet.lid("d"))
    assert "priority 1 state 3" in subnet.tool("a", "sminfo")


def test_traffic_survives_the_managers_death_and_restart(subnet):
    subnet.start_opensm()
    puppet = Puppet(subnet.fabric, "--node", "a", env={"PEER_NODE": "b"})
    everything = "send small write read atomic"
    assert puppet.do(everything) == ["success"] * 5
    assert int(subnet.read("manager", "cap_mask"), 16) & IS_SM
    subnet.opensm.close()
    assert not int(subnet.read("manager", "cap_mask"), 16) & IS_SM
    assert puppet.do(everything) == ["success"] * 5
    before = subnet.sweeps()
    subnet.start_opensm(wait=False)
    while subnet.sweeps() == before:
        assert puppet.do(everything) == ["success"] * 5 and subnet.opensm.returncode is None
    assert puppet.do(everything) == ["success"] * 5
    puppet.finish()
    assert not subnet.errors()


def can_connect(subnet, client, server):
    """By librdmacm, which asks the administrator for a path in any partition."""
    address, port = f"127.2.{'abcd'.index(server)}.1", free_port()
    listener = subnet.start(server, "stdbuf", "-oL", "rping", "-sd", "-C", 1, "-p", port)
    listener.wait_for_output("rdma_listen")
    caller = subnet.run(client, "rping", "-c", "-a", address, "-C", 1, "-p", port, check=False)
    listener.close()
    assert caller.has_succeeded or "ROUTE_ERROR" in caller.stderr, caller
    return caller.has_succeeded


def test_two_partitions_cannot_reach_each_other(subnet):
    subnet.start_opensm("-P", subnet.write_partitions("""
        Default=0x7fff : ALL=limited, SELF=full;
        red=0x1 : {a}=full, {b}=full;
        blue=0x2 : {c}=full, {d}=full;"""))
    assert [can_connect(subnet, *pair) for pair in ("ab", "cd", "ac", "db")] == [
        True, True, False, False]

    # With no path to ask for, a program can still send. The receiver then refuses.
    port, keys = free_port(), [subnet.read("a", f"pkeys/{index}") for index in (0, 1)]
    command = ["ib_send_lat", "-c", "UD", "-F", "-p", port, f"--pkey_index={keys.index('0x8001')}"]
    server = subnet.start("a", *command)
    server.wait_for_listener(port)
    subnet.start("c", *command, "127.0.0.1")
    server.wait_for(lambda: subnet.fabric.counters(node="a")["pkey_violations"])
    assert subnet.fabric.counters(node="a")["received_messages"] < 10  # those of rping
    info = fields(subnet.tool("b", "smpquery", "portinfo", subnet.lid("a")))
    assert info["PkeyViolations"] == "1"
    assert not subnet.errors()


def test_limited_members_reach_only_full_ones_until_the_file_changes(subnet):
    partitions = "Default=0x7fff : ALL=limited, SELF=full; storage=0x3 : {a}=full, {b}=%s, {c};"
    subnet.start_opensm("-P", subnet.write_partitions(partitions % "limited"))
    assert [can_connect(subnet, *pair) for pair in ("ba", "ac", "bc")] == [True, True, False]
    subnet.write_partitions(partitions % "full")
    subnet.reconfigure()
    assert can_connect(subnet, "b", "c")


def test_conformance_with_path_bits_and_partitions(subnet):
    subnet.start_opensm("-l", "2", "-P", subnet.write_partitions(
        "Default=0x7fff : ALL=full; red=0x1 : {a}=full; storage=0x3 : {a}=limited;"))
    report = json.loads(subnet.run("a", "softhca", "conform", "--json", "infiniband").stdout)
    assert {check["result"] for check in report["checks"]} == {"pass"}
    assert "LMC 2" in [check["detail"] for check in report["checks"]]


def test_a_group_is_joined_through_it(subnet):
    subnet.start_opensm("-P", subnet.write_partitions("Default=0x7fff, ipoib : ALL=full;"))
    command = ["mckey", "-m", "239.1.2.3", "-C", 10]
    receiver = subnet.start("a", *command, options=["--log", "calls"])
    receiver.wait_for(lambda: "attached to" in receiver.stderr)
    receiver.send_signal(signal.SIGSTOP)
    subnet.run("b", *command, "-s")
    # With one member left, OpenSM takes the group off the switch. The packets are through by then.
    subnet.opensm.wait_for(lambda: "0xc001" not in subnet.tool(
        "c", "ibroute", "-M", "-D", "0,1"))
    receiver.send_signal(signal.SIGCONT)
    assert "data transfers complete" in receiver.wait().stdout


def test_a_key_shuts_out_whoever_lacks_it(subnet):
    options = subnet.fabric.directory / "opensm.conf"
    options.write_text("m_key 0x1234\nm_key_protection_level 2\nm_key_lease_period 0\n")
    subnet.start_opensm("-F", options)
    lid = subnet.lid("b")
    assert subnet.run("a", "smpquery", "-t", 20, "portinfo", lid, check=False).returncode
    port = fields(subnet.tool("a", "smpquery", "-y", "0x1234", "portinfo", lid))
    assert port["ProtectBits"] == "2" and int(port["MkeyViolations"]) > 0
    assert not subnet.errors()


def test_sysfs_follows_the_manager_without_a_new_tree(subnet):
    script = (f"import os, time; file = os.open('{PORT}/state', 0)\n"
              "print(os.pread(file, 99, 0), flush=True)\n"
              "while os.pread(file, 99, 0) != b'4: ACTIVE\\n': time.sleep(0.01)")
    reader = subnet.start("a", "python3", "-c", script)
    reader.wait_for_output("2: INIT")
    trees = sorted(subnet.fabric.path.glob("view-*"))
    subnet.start_opensm(node="b")
    reader.wait()
    assert subnet.lid("a") and sorted(subnet.fabric.path.glob("view-*")) == trees


def test_it_stands_by_on_a_fabric_that_manages_itself(make_fabric):
    subnet = Subnet(make_fabric("infiniband"), "internal")
    opensm = subnet.start_opensm(wait=False)
    opensm.wait_for(lambda: subnet.log.exists() and "STANDBY" in subnet.log.read_text())
    assert re.fullmatch(r"softhca: .* manages itself.* --sm external\n", opensm.stderr)
    assert subnet.read("a", "sm_lid") == "0x1"
    opensm.send_signal(signal.SIGTERM)
    opensm.wait()
