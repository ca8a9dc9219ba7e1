"""The test suite's own guards: nothing is left out in silence."""
import os
import shutil
import subprocess
import sys

import pytest

from fabrics import ROOT

HUGE_PAGES = "the machine has no huge pages reserved"


def run_suite(directory, source, *options):
    """Runs one file of tests as CI would."""
    shutil.copy(ROOT / "tests/conftest.py", directory)
    (directory / "test_it.py").write_text(f"import pytest\n{source}\n")
    return subprocess.run([sys.executable, "-m", "pytest", *options], cwd=directory, text=True,
                          env={"FORBID_SKIPS": "1", "PYTHONPATH": str(ROOT / "tests/support"),
                               "PATH": os.defpath}, capture_output=True)


@pytest.mark.parametrize("source, is_allowed", [
    (f"def test(): pytest.skip('{HUGE_PAGES}')", True),
    ("def test(): pytest.skip('needs a program')", False),
    ("@pytest.mark.skipif(True, reason='needs a program')\ndef test(): pass", False),
    ("@pytest.mark.xfail\ndef test(): assert False", False),
    ("pytest.importorskip('a_missing_module')", False),
], ids=["listed", "call", "mark", "expected-failure", "module"])
def test_ci_fails_on_a_skip_that_is_not_listed(tmp_path, source, is_allowed):
    run = run_suite(tmp_path, source)
    assert (run.returncode == 0) == is_allowed, run.stdout
    assert ("may not be skipped" in run.stdout) != is_allowed


@pytest.mark.parametrize("options, summary", [([], "2 passed"), (["--quick"], "1 passed, 1 skip")])
def test_only_a_quick_run_skips_thorough_tests(tmp_path, options, summary):
    run = run_suite(tmp_path, "def test(): pass\n@pytest.mark.thorough\ndef test_more(): pass",
                    "-ra", *options)
    assert run.returncode == 0 and summary in run.stdout, run.stdout
    assert ("runs without QUICK=1" in run.stdout) == bool(options)


@pytest.mark.thorough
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


@pytest.mark.parametrize("file, header, is_allowed", [
    ("hca/qp.c", "base/log.h", True),  # through wire
    ("fabric/fabric.c", "hca/published.h", True),
    ("fabric/fabric.c", "hca/qp.h", False),
    ("hca/qp.c", "link/link.h", False),
    ("hca/qp.c", "../link/link.h", False),
    ("link/udp/link.c", "link/shm/ring.h", False),
    ("verbs/qp.c", "preload/preload.h", False),
    ("card/pci/dma.c", "card/mlx4/card.h", False),
    ("unlisted/new.c", "base/log.h", False),
])
@pytest.mark.thorough
def test_lint_holds_includes_to_the_table_of_layers(tmp_path, file, header, is_allowed):
    for folder in "src", "docs":
        shutil.copytree(ROOT / folder, tmp_path / folder)
    (tmp_path / "src" / file).parent.mkdir(exist_ok=True)
    with open(tmp_path / "src" / file, "a") as source:
        source.write(f'#include "{header}"\n')
    run = subprocess.run([sys.executable, ROOT / "scripts/check_includes.py", tmp_path],
                         capture_output=True, text=True)
    assert (run.returncode == 0) == is_allowed, run.stdout
    assert (file in run.stdout) != is_allowed and not run.stderr
