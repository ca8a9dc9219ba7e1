"""`softhca conform` on Soft-RoCE: the checks suit another device, and can fail."""
import json
import os
import subprocess
from pathlib import Path

import pytest

HERE = Path(__file__).resolve().parent
BUILD = HERE.parent.parent / os.environ.get("BUILD", "build")

# What Debian 12's Soft-RoCE gets wrong; docs/conformance.md explains each.
THE_THREE_FAULTS = {
    "last-wqe/raised-once.rc": "expected the event 'last WQE reached', seen none",
    "state-machine/sqd-holds-then-releases.rc": "after the return to RTS: expected a completion",
    "flush/receive-posted-in-err.rc": "expected a completion, seen none",
}
OTHER_FAULTS = """
    cq-ex/one-entry cq/overrun-breaks-the-qp datagram/qkey-high-bit flush/receive-posted-in-err
    inline/too-long.*.sum-past-4g last-wqe/raised-* last-wqe/follows-the-last-completion
    protection/*receive-too-short protection/gather.*-key protection/gather.other-pd
    protection/gather.wrong-tag protection/responder-event queues/longer-than-max-msg-sz
    srq/keys-of-its-own-pd state-machine/communication-established
    state-machine/refusal-sets-bad-wr state-machine/sqd-event-once
    state-machine/sqd-finishes-started-work state-machine/sqd-holds-then-releases
    state-machine/sqd-shows-in-query state-machine/value-out-of-range.pkey-index
    state-machine/value-out-of-range.responder-resources windows/bounds
    windows/send-with-invalidate wr/atomic-write wr/failed-batch-sends-nothing.inline-sum
    wr/inline-is-copied-by-the-setter wr/list-is-concatenated
""".split()


def conform_on_rxe(*arguments):
    process = subprocess.run(
        [HERE / "rxe-vm", "--", "./softhca-conform", "--device", "rxe0", "--json", *arguments],
        cwd=BUILD, env={**os.environ, "RXE_VM_TIMEOUT": "1500"}, capture_output=True, text=True)
    assert process.returncode in (0, 1), process.stderr
    return json.loads(process.stdout)


@pytest.fixture(scope="module")
def three_faults():
    report = conform_on_rxe("--timeout", "5", *THE_THREE_FAULTS)
    return {check["name"]: check for check in report["checks"]}


@pytest.mark.parametrize("name", THE_THREE_FAULTS)
def test_finds_the_fault(three_faults, name):
    assert three_faults[name]["result"] == "fail"
    assert THE_THREE_FAULTS[name] in three_faults[name]["detail"]


@pytest.mark.thorough
def test_passes_the_rest():
    report = conform_on_rxe("--timeout", "30", *(f"--exclude={name}" for name in OTHER_FAULTS))
    assert [f"{check['name']}: {check['detail']}"
            for check in report["checks"] if check["result"] == "fail"] == []
    assert report["passed"] >= 500
