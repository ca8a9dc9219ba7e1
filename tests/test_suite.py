"""The test suite's own guards: nothing is left out in silence."""
import os
import shutil
import subprocess
import sys

import pytest

from fabrics import ROOT

HUGE_PAGES = "the machine has no huge pages reserved"


@pytest.mark.parametrize("source, is_allowed", [
    (f"def test(): pytest.skip('{HUGE_PAGES}')", True),
    ("def test(): pytest.skip('needs a program')", False),
    ("@pytest.mark.skipif(True, reason='needs a program')\ndef test(): pass", False),
    ("@pytest.mark.xfail\ndef test(): assert False", False),
    ("pytest.importorskip('a_missing_module')", False),
], ids=["listed", "call", "mark", "expected-failure", "module"])
def test_ci_fails_on_a_skip_that_is_not_listed(tmp_path, source, is_allowed):
    shutil.copy(ROOT / "tests/conftest.py", tmp_path)
    (tmp_path / "test_it.py").write_text(f"import pytest\n{source}\n")
    run = subprocess.run([sys.executable, "-m", "pytest"], cwd=tmp_path, text=True,
                         env={"FORBID_SKIPS": "1", "PYTHONPATH": str(ROOT / "tests/support"),
                              "PATH": os.defpath}, capture_output=True)
    assert (run.returncode == 0) == is_allowed, run.stdout
    assert ("may not be skipped" in run.stdout) != is_allowed


def test_a_package_that_comes_after_the_first_build_is_found(tmp_path):
    packages, build = tmp_path / "packages", tmp_path / "build"
    packages.mkdir()

    def configure(wanted):
        return subprocess.run(["scripts/configure", build, "-Dproducts=false",
                               f"-Dtest_libraries={wanted}"], cwd=ROOT, capture_output=True,
                              env={"PATH": os.defpath, "PKG_CONFIG_LIBDIR": str(packages),
                                   "CMAKE": "false"}).returncode == 0

    assert configure("auto") and "test_ring" not in (build / "build.ninja").read_text()
    assert not configure("enabled")
    (packages / "cmocka.pc").write_text("Name: cmocka\nDescription: late\nVersion: 1\n")
    assert configure("auto") and "test_ring" in (build / "build.ninja").read_text()
