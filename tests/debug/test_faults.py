"""Fault rules, given at the start and in a running fabric."""
import fcntl
import re
import signal
import time

import pytest

from puppet import Puppet

TRAFFIC = "send write read atomic "
OK = "success"
GAVE_UP = "transport retry counter exceeded"
FLUSHED = "Work Request Flushed Error"
NO_TIMEOUT = {"TIMEOUT": "0"}
LONG_TIMEOUT = {"TIMEOUT": "16"}


@pytest.mark.parametrize("rule, evidence", [
    ("drop=0.01", "retransmissions"),
    ("duplicate=20%", "duplicate_request"),
    ("reorder=0.01", "out_of_sequence"),
    ("corrupt=0.01", "icrc_errors"),
    ("delay=300us", "injected_faults"),
    ("drop=0.005;duplicate=0.05;reorder=0.005;delay=1ms,chance=0.005", "retransmissions"),
])
def test_data_survives_a_bad_wire(fabric, rule, evidence):
    puppet = Puppet(fabric, "--fault", rule, env={"TIMEOUT": "14"})
    assert puppet.do(TRAFFIC * 5) == [OK] * 20
    counters = fabric.counters()
    assert counters[evidence] > 0
    assert counters["direct_bytes"] == 0
    assert puppet.finish().stderr == ""


@pytest.mark.xdist_group("port 4791 on loopback")
def test_data_survives_loss_on_the_network(fabric):
    puppet = Puppet(fabric, "--net", "lo", "--link", "udp", "--fault", "drop=0.01",
                    env=LONG_TIMEOUT)
    assert puppet.do(TRAFFIC * 5) == [OK] * 20
    assert fabric.counters()["injected_faults"] > 0


@pytest.mark.parametrize("conditions, struck", [
    ("op=write", 64), ("op=response", 64), ("op=read", 1), ("op=atomic", 0), ("op=write,nth=3", 1),
    ("op=write,every=10", 6), ("op=write,count=5", 5), ("op=write,nth=61,count=9", 4),
    ("op=write,chance=0", 0), ("op=write,qp={qpn}", 64), ("qp=5", 0), ("device=1", 0),
    ("op=write,pid={pid}", 64), ("op=write,pid={peer_pid}", 0),
])
def test_conditions_choose_packets(fabric, conditions, struck):
    puppet = Puppet(fabric, env=NO_TIMEOUT)
    fabric.softhca("fault", "duplicate," + conditions.format(**vars(puppet)))
    assert puppet.do("write") == [OK]
    if "read" in conditions or "response" in conditions:
        assert puppet.do("read") == [OK]
    assert fabric.counters()["injected_faults"] == struck


def test_a_seed_repeats_its_decisions(make_fabric):
    def struck(seed):
        puppet = Puppet(make_fabric(), "--fault", "duplicate=0.3,op=write", "--seed", seed,
                        "--log", "calls", env=NO_TIMEOUT)
        assert puppet.do("write " * 8) == [OK] * 8
        return re.findall(r"fault: duplicate .* PSN (\w+)", puppet.process.stderr)

    first = struck(1)
    assert 100 < len(first) < 210
    assert struck(1) == first != struck(2)


def test_a_rule_stops_direct_copies_in_a_running_fabric(each_fabric):
    puppet = Puppet(each_fabric)
    assert puppet.do(TRAFFIC) == [OK] * 4
    each_fabric.softhca("fault", "drop,op=write")
    assert puppet.do("read write") == [OK, GAVE_UP]


@pytest.mark.parametrize("rule, outcome", [
    ("partition", GAVE_UP), ("partition={peer_pid}", GAVE_UP), ("partition=1", OK),
    ("partition=127.0.0.1", GAVE_UP), ("partition=::1", GAVE_UP),
    ("partition=203.0.113.77", OK), ("port-down,pid={peer_pid}", GAVE_UP), ("partition;clear", OK),
])
def test_cutting_off(fabric, rule, outcome):
    puppet = Puppet(fabric)
    assert puppet.do("write") == [OK]
    fabric.softhca("fault", rule.format(**vars(puppet)))
    assert puppet.do("write") == [outcome]


def test_a_port_goes_down_and_up_for_newcomers_too(fabric):
    puppet = Puppet(fabric)
    fabric.softhca("fault", "port-down")
    assert puppet.do("event") == ["port error"]
    assert "PORT_DOWN" in fabric.run("ibv_devinfo").stdout
    fabric.softhca("fault", "port-up")
    assert puppet.do("event write") == ["port active", OK]
    assert "PORT_ACTIVE" in fabric.run("ibv_devinfo").stdout


def test_a_stopped_holder_of_the_rules_or_the_capture_holds_up_nobody(fabric):
    puppet = Puppet(fabric, "--pcap", "all.pcap")
    fabric.softhca("fault", "clear")
    puppet.finish()
    with open(fabric.path / "faults") as rules, open(fabric.directory / "all.pcap") as capture:
        for file in rules, capture:
            fcntl.flock(file, fcntl.LOCK_EX)
        case = fabric.run("env", "SOFTHCA_PCAP=all.pcap", "path_cases", "write_four_packets",
                          timeout=30)
    assert case.stdout == f"{OK}\n"


def test_rules_end_with_the_processes_that_took_them(fabric):
    puppet = Puppet(fabric)
    fabric.softhca("fault", "port-down")
    puppet.finish()
    assert Puppet(fabric).do("write") == [OK]


@pytest.mark.parametrize("rule, event", [
    ("qp-fatal", "local work queue catastrophic error"), ("cq-fatal", "CQ error"),
    ("srq-fatal", "SRQ catastrophic error"), ("device-fatal", "local catastrophic error"),
])
def test_fatal_events(fabric, rule, event):
    puppet = Puppet(fabric)
    fabric.softhca("fault", f"{rule},pid={puppet.pid}")
    assert puppet.do("event") == [event]
    puppet.process.wait_for_output(f"QP {puppet.qpn:#x}: goes to ERR on fatal error: a fault rule")
    assert f"QP {puppet.peer_qpn:#x}" not in puppet.process.stderr


USABLE = ["devices 1", "sysfs ok", "open ok", "query ok"]


@pytest.mark.parametrize("layer", ["default", "infiniband"])
@pytest.mark.parametrize("remedy", ["device-return", "clear"])
def test_a_device_is_removed_and_returns(make_fabric, layer, remedy):
    dead = ["register EIO", "modify EIO"]
    assert make_fabric(layer).run("unplugged", "device-removal", remedy).stdout.splitlines() == [
        *["RDMA_CM_EVENT_DEVICE_REMOVAL"] * 2, "local catastrophic error", "devices 0",
        "sysfs ENOENT", "open ENODEV", "query EIO", *dead, "accept EIO", *USABLE, *dead,
        "connected again"]


def test_a_removed_device_is_gone_for_peers_and_newcomers(fabric):
    puppet = Puppet(fabric)
    fabric.softhca("fault", "device-removal,device=1", f"device-removal,pid={puppet.peer_pid}")
    assert puppet.do("write") == [GAVE_UP]
    listing = fabric.run("ibv_devices", options=["--devices", "3"]).stdout
    assert re.findall(r"softhca\d", listing) == ["softhca0", "softhca2"]


def test_a_device_is_removed_at_the_nth_request(fabric):
    puppet = Puppet(fabric, "--fault", "device-removal,nth=2")
    assert puppet.do("write write event") == [OK, FLUSHED, "local catastrophic error"]


def test_an_address_change_is_announced(fabric):
    assert fabric.run("unplugged", "address-change").stdout.splitlines() == [
        *["RDMA_CM_EVENT_ADDR_CHANGE"] * 2, "GID table change", *USABLE, "register ok", "modify ok",
        "connected again"]


@pytest.mark.parametrize("operation", ["send", "write", "read"])
def test_a_slow_link_takes_its_time_and_loses_nothing(fabric, operation):
    """The message takes four times the QP's timeout."""
    puppet = Puppet(fabric, "--fault", "rate=2Mbit", env={"TIMEOUT": "14"})
    start = time.monotonic()
    assert puppet.do(operation) == [OK]
    assert time.monotonic() - start > 65536 * 8 / 2e6
    assert fabric.counters()["retransmissions"] == 0


def test_an_event_waits_for_the_nth_request(fabric):
    puppet = Puppet(fabric, "--fault", "qp-fatal,nth=3")
    assert puppet.do("write write write") == [OK, OK, FLUSHED]


@pytest.mark.parametrize("status, words", [
    ("rem_access_err", "remote access error"), ("retry_exc_err", GAVE_UP),
    ("LOC_LEN_ERR", "local length error"), ("rnr_retry_exc_err", "RNR retry counter exceeded"),
])
def test_the_nth_request_fails(fabric, status, words):
    puppet = Puppet(fabric, "--fault", f"error={status},op=write,nth=2")
    assert puppet.do("write read write read") == [OK, OK, words, FLUSHED]
    assert "a fault rule said so" in puppet.process.stderr


@pytest.mark.parametrize("rule, words", [("error=retry_exc_err", GAVE_UP), ("qp-fatal", FLUSHED)])
def test_rules_for_requests_strike_small_sends(fabric, rule, words):
    puppet = Puppet(fabric, "--fault", f"{rule},nth=4")
    assert puppet.do("small " * 4) == [OK, OK, OK, words]


def test_each_verb_can_fail(fabric):
    refusal = fabric.softhca("fault", "fail=", check=False).stderr
    verbs = re.findall(r"ibv_\w+", refusal)
    options = [f"--fault=fail={verb},errno=EIO,count=2" for verb in verbs]
    failures = fabric.run("call_verbs", options=options).stdout.splitlines()
    assert len(verbs) == 17
    assert sorted(failures) == sorted(f"{verb} EIO" for verb in verbs * 2)


def test_the_nth_call_fails(fabric):
    puppet = Puppet(fabric, "--fault", "fail=ibv_post_send,nth=2")
    assert puppet.do("write write write") == [OK, "ENOMEM", OK]


def test_a_time_scale_shortens_retries(fabric):
    hours = {"TIMEOUT": "31"}
    puppet = Puppet(fabric, "--fault", "drop", "--time-scale", "0.000001", env=hours)
    assert puppet.do("write") == [GAVE_UP]


def test_a_delay_is_waited_for(fabric):
    puppet = Puppet(fabric, "--fault", "delay=0.3s,op=read", env=NO_TIMEOUT)
    start = time.monotonic()
    assert puppet.do("read") == [OK]
    assert time.monotonic() - start >= 0.3


def test_a_stopped_process_takes_the_rule_later(fabric):
    puppet = Puppet(fabric)
    puppet.process.send_signal(signal.SIGSTOP)
    assert f"process {puppet.pid} does not answer" in fabric.softhca("fault", "port-down").stderr
    puppet.process.send_signal(signal.SIGCONT)
    assert puppet.do("event") == ["port error"]


@pytest.mark.parametrize("rule, column, expected", [
    ("dorp", 1, "drop, duplicate"), ("drop=2", 6, "a probability"), ("drop=", 6, "a probability"),
    ("delay", 1, "= and a value"), ("delay=5", 7, "a time"), ("drop,", 6, "pid, device"),
    ("drop,nth=0", 10, "a number from 1"), ("drop,qp=-1", 9, "a number from 1 to 16777215"),
    ("port-down=1", 10, "a comma"), ("port-up,every=2", 9, "a condition that"),
    ("error=success", 7, "loc_len_err"), ("error=rem_op_err,op=ack", 21, "a kind of request"),
    ("fail=ibv_reg_mr,errno=ENOPE", 23, "the name of an errno"), ("partition=x/", 11, "a pid, an"),
    ("drop,node=7", 11, "a name of at most"), ("partition=a,node=b", 13, "a condition that"),
])
def test_a_bad_rule_is_refused_with_place_and_cause(fabric, rule, column, expected):
    message = f"bad fault rule '{rule}' at column {column}: expected {expected}"
    for command in ["run", "--fault", rule, "true"], ["fault", f"drop {rule}"]:
        process = fabric.softhca(*command, check=False)
        assert process.returncode == 2 and message in process.stderr


def test_the_library_refuses_a_bad_rule(fabric):
    process = fabric.run("env", "SOFTHCA_FAULT=dorp", "ibv_devinfo", check=False)
    assert process.returncode != 0 and "bad fault rule 'dorp'" in process.stderr


def test_a_rule_needs_a_running_fabric(fabric):
    process = fabric.softhca("fault", "port-down", check=False)
    assert process.returncode == 1 and "no process is running" in process.stderr


@pytest.mark.parametrize("options, least", [
    ("--fault error=retry_exc_err,every=300", 4),
    ("--fault drop=0.3,op=write --time-scale 0.001 --seed 7", 2),
    ("--fault drop,op=cm,nth=2 --fault qp-fatal,nth=10", 2),
])
def test_the_example_reconnects(fabric, options, least):
    output = fabric.run("reconnect", options=options.split()).stdout
    assert int(re.search(r"1000 of 1000 records are intact, after (\d+)", output)[1]) >= least
