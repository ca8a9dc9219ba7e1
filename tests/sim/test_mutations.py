"""The simulator can fail: it catches each of twelve bugs, put into a copy of the engine."""
import re
import subprocess

import pytest

from fabrics import BUILD, ROOT

pytestmark = [pytest.mark.slow]

# A file of src/hca, a passage that it holds once, and what the bug makes of that.
BUGS = {
    "an ACK covers one packet too many": (
        "replies.c", "psn_add(expected, -1)", "expected"),
    "a duplicate is not acknowledged again": (
        "responder.c", "            reply_ack(qp);\n        else", "            ;\n        else"),
    "a duplicate atomic is executed again": (
        "responder.c", "reply_again(qp, packet);",
        "execute_read_or_atomic(qp, packet, qp->shared->pd, &expected);"),
    "a late duplicate READ breaks the responder": (
        "replies.c", "if (!(responder->never_answered & 1U << slot))", "if (false)"),
    "a broken UC message is continued": (
        "responder.c", "return traits & WIRE_IS_FIRST;",
        "qp->responder.message = traits & WIRE_IS_SEND;\nreturn true;"),
    "a resumed READ starts from the beginning": (
        "requester.c", "packet.address += offset;", ""),
    "a fence is ignored": (
        "requester.c", "(send->flags & HCA_FENCE)", "false"),
    "progress stops the retry timer": (
        "completer.c", "if (requester->unacked_psn != requester->fresh_psn)", "if (false)"),
    "a key grants one byte too many": (
        "keys.c", "use->length, entry->length))", "use->length - !!use->length, entry->length))"),
    "a reference is fetched after its request was flushed": (
        "direct.c", "!hca_state_sends(atomic_load(&sender->state))", "false"),
    "a predicted SEND is posted past SQD": (
        "predicted_sending.c", "return predicted_is_streaming(qp) &&",
        "return (predicted_is_streaming(qp) || hca_qp_state(qp) == HCA_SQD) &&"),
    "a predicted ACK leaves the retry timer running": (
        "predicted_arrival.c", "completer_after_progress(qp);", ""),
    "a target goes on dropping after a recall": (
        "delegation.c", "atomic_fetch_and(&qp->shared->sequence, ~SEQUENCE_RECALLED);", ";"),
    "an executed READ completes without its data": (
        "delegation.c", "!direct_read_again(qp, send)", "false"),
}
SCHEDULES = "100000"


def build_simulator(directory, name, passage, replacement):
    """Links the changed file with the other objects of the build."""
    source = (ROOT / "src/hca" / name).read_text()
    assert source.count(passage) == 1, f"{name} has changed; describe the bug anew"
    (directory / name).write_text(source.replace(passage, replacement))
    layers = "tests/sim", "src/hca", "src/mad", "src/port", "src/wire", "src/base"
    objects = [file for layer in layers
               for file in (BUILD / layer).glob("*.p/*.o") if file.name != f"{name}.o"]
    subprocess.run(["cc", "-O1", "-w", "-D_GNU_SOURCE", "-I", ROOT / "src", directory / name,
                    *objects, "-ldeflate", "-o", directory / "sim"], check=True)
    return directory / "sim"


def run(*command):
    return subprocess.run(command, capture_output=True, text=True, timeout=300)


@pytest.mark.parametrize("bug", [pytest.param(bug, marks=[pytest.mark.thorough] * (number >= 2))
                                 for number, bug in enumerate(BUGS)])
def test_bug_is_caught_and_its_seed_replays(tmp_path, bug):
    simulator = build_simulator(tmp_path, *BUGS[bug])
    failure = re.search(r"seed (\d+) fails.*", run(simulator, "1", SCHEDULES).stdout)
    assert failure, "the bug went unnoticed"
    print(failure[0])
    assert failure[0] in run(simulator, "-v", failure[1]).stdout
    assert run(BUILD / "tests/sim/sim", failure[1]).returncode == 0
