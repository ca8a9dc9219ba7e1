"""softhca passes `softhca conform`, and that command does what its help says."""
import fnmatch
import json
import os
import re
import signal
from pathlib import Path
from xml.etree import ElementTree

import pytest

from fabrics import ROOT

HEAVY_GROUPS = ["huge", "soak"]
GROUPS = sorted({re.search(r'#define GROUP +"(.+)"', source.read_text())[1]
                 for source in ROOT.glob("src/conform/checks/*.c")} - set(HEAVY_GROUPS))

# Only a hang should reach the timeout, even on a loaded machine.
CONFORM = ["softhca", "conform", "--json", "--timeout", "30"]

# Where the suite lets devices differ, these are softhca's answers.
ANSWERS = {
    "atomics/misaligned-event": "invalid request local work queue error",
    "atomics/misaligned-with-wrong-key": "remote invalid request error",
    "cm/backlog": "kept waiting",
    "cm/every-local-address": "all addresses",
    "cm/peer-killed-with-living-child": "disconnected",
    "datagram/longer-than-mtu.ud": "local length error",
    "device/every-gid-carries-traffic.*": "0; 1; 2; 3",
    "infiniband/completion-names-the-source.ud": "LMC 0",
    "memory/rereg-access": "a read-only region can be made writable",
    "moderation/by-count.rc": "with the last completion",
    "moderation/by-time.rc": "after the period",
    "odp/capability-bits.rc": "send srq write read atomic atomic-write",
    "odp/capability-bits.uc": "send srq write",
    "odp/capability-bits.ud": "send srq",
    "odp/capability-bits.xrc": "srq write read atomic atomic-write",
    "peer/killed*": "transport retry counter exceeded",
    "protection/receive-scatter.*": "local protection error",
    "protection/receive-too-short.*": "local length error",
    "protection/write-with-immediate": "local access error",
    "queues/*-queue-full*": "exact",
    "queues/*freed*": "freed by polling",
    "raw/frame.*": "qp_num is the QP's",
    "state-machine/receive-in-reset.*": "EINVAL",
    "state-machine/refusal-sets-bad-wr": "EINVAL",
    "state-machine/send-before-rts.*": "EINVAL",
    "state-machine/send-error-halts-queue.*": "SQE",
    "steering/beside-another.[dsa]*": "a frame for another MAC comes back",
    "windows/new-key-keeps-its-index": "success",
    "windows/send-with-bad-invalidate": "no answer",
}

CONNECTX3_LIMITS = {
    "max_qp": 131000, "max_qp_wr": 16351, "max_sge": 32, "max_sge_rd": 30, "max_cq": 65408,
    "max_cqe": 4194303, "max_mr": 524032, "max_pd": 32764, "max_qp_rd_atom": 16,
    "max_qp_init_rd_atom": 128, "max_srq": 65472, "max_srq_wr": 16383, "max_srq_sge": 31,
    "max_mcast_grp": 8192, "max_mcast_qp_attach": 248,
}


def host_excuses():
    """The checks that need an address which this host lacks."""
    table = Path("/proc/net/if_inet6")
    ipv6 = [line.split()[-1] for line in table.read_text().splitlines()] if table.exists() else []
    has_route = len(Path("/proc/net/route").read_text().splitlines()) > 1
    return ["cm/loopback.ipv6*"] * ("lo" not in ipv6) + ["cm/every-local-address"] * (not has_route)


def results(process):
    assert process.wait(check=False, timeout=900).returncode in (0, 1), process
    return json.loads(process.stdout)["checks"]


def conform(fabric, *arguments):
    return results(fabric.start(*CONFORM, *arguments))


def complaint(check, lacks):
    """What is wrong with a check's result on softhca, if anything."""
    def is_among(patterns):
        return [pattern for pattern in patterns if fnmatch.fnmatch(check["name"], pattern)]

    if check["result"] == "skip" and is_among(host_excuses()):
        return None
    if check["result"] == "skip" and check["detail"] in lacks:
        return None
    if check["result"] != "pass":
        return f"{check['result']}: {check['detail']}\n    {check['rule']}"
    expected = next((ANSWERS[pattern] for pattern in is_among(ANSWERS)), "")
    if check["detail"] != expected and check["name"] != "device/limits":
        return f"expected the answer '{expected}', seen '{check['detail']}'"
    return None


def assert_all_pass(checks, lacks=("no InfiniBand port",)):
    complaints = [f"{check['name']}: {text}" for check in checks
                  if (text := complaint(check, lacks))]
    assert checks
    assert not complaints, "\n".join(complaints)


@pytest.mark.parametrize("group", [group for group in GROUPS if group != "infiniband"])
def test_group(each_fabric, group):
    assert_all_pass(conform(each_fabric, group))
    if each_fabric.mode != "default":
        assert each_fabric.counters()["direct_bytes"] == 0


@pytest.mark.thorough
def test_on_infiniband(make_fabric):
    """Only an external manager makes partitions: see tests/management/test_opensm.py."""
    checks = {check["name"]: check for check in conform(make_fabric("infiniband"))}
    for name, check in checks.items():
        if name.startswith("device/every-gid-carries-traffic"):
            assert check["detail"] == "0"
            check["detail"] = "0; 1; 2; 3"
    assert_all_pass(checks.values(),
                    lacks=("no RoCE port", "no second partition", "no limited membership",
                           "no raw packet QPs with flow steering"))


@pytest.mark.thorough
def test_with_zero_copy(make_fabric):
    fabric = make_fabric("zero-copy")
    assert_all_pass(conform(fabric))
    assert fabric.counters()["zero_copy_bytes"] > 0


@pytest.mark.slow
def test_udp_link(fabric):
    set_up = ("ip link set lo up && ip link add name one type veth && "
              'ip address add 192.0.2.1/24 dev one && ip link set one up && "$@"')
    alone = ["unshare", "--map-root-user", "--net", "sh", "-c", set_up, "sh"]
    if fabric.spawn(*alone, "true").wait(check=False).returncode:
        pytest.skip("needs an unprivileged network namespace")
    run = ["softhca", "run", "--link", "udp", "--net", "lo"]
    assert_all_pass(results(fabric.spawn(*alone, *run, *CONFORM)))
    counters = fabric.counters()
    assert counters["port_rcv_packets"] > 10_000 and not counters["direct_bytes"]


@pytest.mark.slow
@pytest.mark.thorough
def test_gibibyte_messages(each_fabric):
    assert_all_pass(conform(each_fabric, "huge"))


@pytest.mark.slow
def test_connections_leak_nothing(fabric):
    assert_all_pass(conform(fabric, "soak"))


@pytest.mark.parametrize("index", range(4))
def test_each_gid_index(fabric, index):
    assert_all_pass(conform(fabric, "--gid-index", index, "datagram", "data/*.past-mtu"))


def test_limits_are_at_least_a_connectx3s(fabric):
    (check,) = conform(fabric, "device/limits")
    limits = {name: int(value) for name, value in re.findall(r"(\w+)=(\d+)", check["detail"])}
    assert {name: min(limits[name], least) for name, least in CONNECTX3_LIMITS.items()} \
        == CONNECTX3_LIMITS


def listed(fabric, *arguments):
    return fabric.softhca("conform", "--list", *arguments).stdout.split()


def test_every_check_has_a_name_a_rule_and_a_source(fabric):
    checks = json.loads(fabric.softhca("conform", "--list", "--json").stdout)["checks"]
    names = [check["name"] for check in checks]
    assert names == listed(fabric)
    assert len(set(names)) == len(names)
    assert len({name.split(".")[0] for name in names}) >= 150
    assert sorted({check["group"] for check in checks}) == GROUPS
    assert all(check["rule"].endswith(".") and check["source"] for check in checks)
    assert [pattern for pattern in ANSWERS if not fnmatch.filter(names, pattern)] == []


def test_patterns(fabric):
    assert listed(fabric, "last-wqe/raised-once") == [
        "last-wqe/raised-once.rc", "last-wqe/raised-once.ud"]
    assert listed(fabric, "last-wqe/raised-once", "-x", "*.rc") == ["last-wqe/raised-once.ud"]
    assert {name.split("/")[0] for name in listed(fabric, "cq", "soak")} == {"cq", "soak"}
    assert listed(fabric, "*") == listed(fabric)


@pytest.mark.parametrize("arguments, message", [
    (["--frobnicate"], "unknown option '--frobnicate'"),
    (["--device"], "--device needs a value"),
    (["--device", "nonesuch"], "there is no device 'nonesuch'"),
    (["--port", "9"], "softhca0 has no port 9"),
    (["--gid-index", "200"], "softhca0 has no GID at index 200"),
    (["--timeout", "soon"], "--timeout takes a number"),
    (["--address", "here"], "--address takes an IPv4 or IPv6 address"),
    (["--junit", "no/such/file"], "cannot write no/such/file"),
    (["nonesuch"], "no check matches 'nonesuch'"),
    (["cq", "-x", "cq"], "no check is left"),
])
def test_bad_arguments(fabric, arguments, message):
    process = fabric.run("softhca", "conform", *arguments, check=False)
    assert (process.returncode, process.stdout) == (2, "")
    assert message in process.stderr and process.stderr.count("\n") == 1


def test_help(fabric):
    assert "--gid-index" in fabric.softhca("conform", "--help").stdout


def test_a_crash_fails_one_check_in_text_and_junit(fabric):
    process = fabric.start("softhca", "conform", "--junit", "out.xml", "soak", "srq/as-asked")

    def children():
        return Path(f"/proc/{process.pid}/task/{process.pid}/children").read_text().split()

    process.wait_for(lambda: len(children()) == 2)
    os.kill(int(children()[1]), signal.SIGTERM)
    assert process.wait(check=False).returncode == 1
    assert re.match(r"FAIL  soak/.*\n +.*expected .*, seen .*\n +rule: .*\n +source: .*\n"
                    r"pass  srq/as-asked\n\nsofthca0 .*: 1 passed, 1 failed, 0 skipped",
                    process.stdout), process

    suite = ElementTree.parse(fabric.directory / "out.xml").getroot()
    assert (suite.get("tests"), suite.get("failures")) == ("2", "1")
    assert [(case.get("classname"), [child.tag for child in case]) for case in suite] == [
        ("soak", ["failure"]), ("srq", [])]
