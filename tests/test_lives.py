"""Nothing of one life of a QP reaches the next, and what was executed is not reported as lost."""
import shutil
import subprocess

import pytest

from fabrics import ROOT

WAYS = ["default", "ring", "zero-copy"]


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("case", [
    "old_request", "old_datagram", "old_answer", "old_key", "owed_at_destroy",
    "owed_at_reset_and_death", "owed_at_error", "owed_at_exit", "flushed_after_delivery",
    "blocked_qps"])
def test_with_packets_in_the_ring(make_fabric, way, case):
    make_fabric(way).run("life_cases", case)


@pytest.mark.parametrize("case", [
    "outlives_the_handle", "outlives_the_process", "passes_on_twice", "ends_with_the_last_holder",
    "events_reach_every_handle", "opened_while_stopped", "waited_for_without_the_lock"])
def test_an_xrc_receive_qp(each_fabric, case):
    each_fabric.run("xrc_cases", case)


@pytest.mark.parametrize("case", [
    "small_job", pytest.param("large_job", marks=pytest.mark.slow)])
def test_all_ranks_meet_within_the_limit_on_descriptors(fabric, case):
    assert fabric.run("life_cases", case, timeout=400).stderr == ""


def check_model(directory, *defines):
    """Spin's report, after it has tried every interleaving."""
    shutil.copy(ROOT / "tests/models/lives.pml", directory)
    subprocess.run(["spin", *defines, "-a", "lives.pml"], cwd=directory, check=True)
    subprocess.run(["cc", "-DSAFETY", "-w", "-o", "pan", "pan.c"], cwd=directory, check=True)
    return subprocess.check_output(["./pan", "-m10000"], cwd=directory, text=True)


def test_the_rules_hold_in_every_interleaving(tmp_path):
    report = check_model(tmp_path)
    assert "errors: 0" in report and "too small" not in report and "not completed" not in report


@pytest.mark.parametrize("rule", ["TAKE_IN", "SPILL", "SPILL_ORDER", "HOLD", "SALVAGE"])
def test_the_model_fails_without_each_rule(tmp_path, rule):
    assert "assertion violated" in check_model(tmp_path, f"-DWITHOUT_{rule}")
