"""Spin tries every interleaving of each protocol's model, whole and with each rule left out.

Leaving a rule out plants a bug. Spin must find it, which shows both that the rule is needed and
that the model's checks can fail.
"""
import re
import shutil
import subprocess
from pathlib import Path

import pytest

HERE = Path(__file__).resolve().parent

DEADLOCK = "invalid end state"
NEVER_ENDS = "acceptance cycle"
TWO_INSIDE = "threads_inside==1"
LANDS_LATE = "&&has_returned"
NOT_RECEIVED = "consumed==peer_produced"
NOT_SENT = "produced==posted"
OUT_OF_TURN = "landed=="
TWO_EXECUTORS = "executors==1"

# For each model, its rules, and what Spin reports without each: mostly a part of an assertion.
RULES = {
    "delegation": {
        "BUSY_CHECK": OUT_OF_TURN,
        "DOUBT": OUT_OF_TURN,
        "DROPPING": OUT_OF_TURN,
        "END_CHECK": OUT_OF_TURN,
        "RESTART": OUT_OF_TURN,
        "SETTLING": DEADLOCK,
    },
    "favoured_lock": {
        "BACKING_OUT": DEADLOCK,
        "COMPILER_BARRIER": TWO_INSIDE,
        "FAVOUR_RESTORED": TWO_INSIDE,
        "LEAVING_AS_ENTERED": DEADLOCK,
        "MEMBARRIER": TWO_INSIDE,
        "OWN_SEATS": TWO_INSIDE,
        "WAIT": TWO_INSIDE,
    },
    "gate": {
        "CLOSING": "revocations!=revocations_seen",
        "COUNT_CHECK": LANDS_LATE,
        "COUNT_FIRST": LANDS_LATE,
        "CUT": LANDS_LATE,
        "CUT_CHECK": "body_landed&&word_landed",
        "CUT_ORDER": "copies_word",
        "SECOND_WAIT": LANDS_LATE,
        "STOP_CHECK": "violated has_returned",
        "TAKING_PAGES": LANDS_LATE,
    },
    "lease": {
        "ANOTHER_PASS": NOT_RECEIVED,
        "COUNT_RESTART": NEVER_ENDS,
        "HAND_OVER": NOT_SENT,
        "LAST_LOOK": NOT_RECEIVED,
        "LEASE_TIMER": NOT_RECEIVED,
        "OWN_FENCE": NOT_RECEIVED,
        "PEER_FENCE": NOT_RECEIVED,
        "PRODUCER_WAITS": NOT_SENT,
        "PROMPT_END": NOT_RECEIVED,
        "SECOND_LOOK": NOT_RECEIVED,
    },
    "lives": dict.fromkeys(["TAKE_IN", "SPILL", "SPILL_ORDER", "HOLD", "SALVAGE"],
                           "assertion violated"),
    "xrc_relay": {
        "ANSWER_CHECK": "answer_psn>answered_psn",
        "ANSWER_FIRST": TWO_EXECUTORS,
        "CHECK_ORDER": TWO_EXECUTORS,
        "CLEARING": NEVER_ENDS,
        "EXECUTION_FIRST": TWO_EXECUTORS,
        "QUEUE": "==expected_psn",
        "RECHECK": "answered_psn==",
        "RING_CHECK": TWO_EXECUTORS,
    },
}

# -a looks for endless runs through an `accept` label. With -f, only those that starve no process.
SEARCH_OPTIONS = {"lease": ["-a"], "xrc_relay": ["-a", "-f"]}


def check_model(directory, model, *defines):
    """Returns Spin's report."""
    for file in HERE.glob("*.pml"):
        shutil.copy(file, directory)
    subprocess.run(["spin", *defines, "-a", f"{model}.pml"], cwd=directory, check=True)
    # NOSTUTTER: a run in which everybody has gone to sleep does not count as an endless one.
    subprocess.run(["cc", "-DNOSTUTTER", "-w", "-o", "pan", "pan.c"], cwd=directory, check=True)
    return subprocess.check_output(["./pan", "-m100000", "-w20", *SEARCH_OPTIONS.get(model, [])],
                                   cwd=directory, text=True)


@pytest.mark.thorough
@pytest.mark.parametrize("model", RULES)
def test_the_rules_hold_in_every_interleaving(tmp_path, model):
    report = check_model(tmp_path, model)
    assert "errors: 0" in report, report
    assert not re.search("too small|not completed|out of memory", report), report


@pytest.mark.thorough
@pytest.mark.parametrize("model, rule", [(model, rule) for model in RULES for rule in RULES[model]])
def test_the_model_fails_without_each_rule(tmp_path, model, rule):
    report = check_model(tmp_path, model, f"-DWITHOUT_{rule}")
    error = re.search(r"^pan:1: .*", report, re.MULTILINE)
    assert error and RULES[model][rule] in error[0], report


def test_no_model_or_rule_is_left_untested():
    found = {file.stem: set(re.findall(r"\bWITHOUT_(\w+)", file.read_text()))
             for file in HERE.glob("*.pml")}
    assert found == {"store_buffers": set(), **{model: set(RULES[model]) for model in RULES}}
