"""Spin checks each model of a protocol."""
import shutil
import subprocess

import pytest

from fabrics import ROOT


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
