"""Fabrics that have ended do not fill /dev/shm, and those that are still wanted stay."""
import json

import pytest

JOB = "eval \"$(softhca env --fabric job-{})\"; cat /sys/class/infiniband/softhca0/fw_ver >&2; "


@pytest.fixture
def machine(cluster):
    """With a /dev/shm of its own, a quarter of a container's."""
    cluster.a.host.configure("mount -t tmpfs -o size=16m,mode=1777 tmpfs /dev/shm")
    del cluster.a.environment["SOFTHCA_FABRIC"], cluster.a.environment["SOFTHCA_NET"]
    return cluster.a


def shell(machine, script):
    return machine.spawn("sh", "-ec", script).wait().stdout


def sent_messages(machine, name):
    counters = json.loads(shell(machine, f"softhca counters --json --fabric {name}"))
    return counters["softhca0"]["sent_messages"]


def test_many_jobs_leave_few_fabrics(machine):
    living = machine.start("sh", "-c", "pinned_cases mapping_fails && exec life_cases stay",
                           options=["--fabric=living"])
    living.wait_for_output("ready")
    shell(machine, "for i in $(seq 100); do (" + JOB.format("$i") + "life_cases old_answer); done")
    assert len(shell(machine, "ls /dev/shm").split()) == 64 + 2
    assert sent_messages(machine, "living") > 0
    for job in 100, 40:
        assert shell(machine, f"softhca counters --fabric job-{job} | grep port_xmit_packets"
                     ).split()[1] != "0"
    assert shell(machine, JOB.format(40) + "echo written again") == "written again\n"


def test_an_old_fabric_goes_and_nothing_else(machine):
    shell(machine, JOB.format("old") + "mkdir -m 700 /dev/shm/other; touch -d -2days /dev/shm/*")
    shell(machine, JOB.format("new"))
    assert [name.split("-")[-1] for name in shell(machine, "ls /dev/shm").split()] == [
        "other", "new"]
