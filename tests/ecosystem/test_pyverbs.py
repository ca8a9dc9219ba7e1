"""rdma-core's own Python suite, as Debian ships it, less the files for one vendor's hardware."""
import gzip
import re
import subprocess
from pathlib import Path

import pytest

SUITE = Path("usr/share/doc/rdma-core/tests")
VENDOR_FILES = re.compile("test_(mlx5|efa|cuda)")
PASSES_WANTED = {"default": 157, "infiniband": 145}

# Every reason for which a test may be skipped. docs/outside-suite.md explains them.
KNOWN_SKIPS = re.compile("|".join([
    "by root on Ethernet",  # only on InfiniBand
    "/dev/dri",
    "access flags 514 is not",  # regions of persistent memory
    "[Hh]uge pages",
    "is InfiniBand , skip RoCE test",
]))


def find_suite(scratch):
    """Slim container images install no documentation, and the suite is filed there."""
    if ("/" / SUITE / "run_tests.py").exists():
        return "/" / SUITE
    subprocess.run(["apt-get", "download", "python3-pyverbs"], cwd=scratch, check=True)
    subprocess.run(["dpkg", "-x", *scratch.glob("*.deb"), scratch], check=True)
    return scratch / SUITE


def unpack(suite, directory, is_wanted=lambda name: not VENDOR_FILES.search(name)):
    directory.mkdir()
    for file in suite.glob("*.py*"):
        if is_wanted(file.name):
            text = gzip.decompress(file.read_bytes()) if file.suffix == ".gz" else file.read_bytes()
            (directory / file.name.removesuffix(".gz")).write_bytes(text)


@pytest.mark.unsanitized
@pytest.mark.parametrize("mode", ["default", "infiniband"])
def test_suite_passes(make_fabric, mode, tmp_path):
    fabric = make_fabric(mode)
    if fabric.spawn("unshare", "--map-root-user", "true").wait(check=False).returncode:
        pytest.skip("needs an unprivileged user namespace")
    unpack(find_suite(tmp_path), fabric.directory / "tests")
    # The suite tries raw packet QPs only as root.
    report = fabric.spawn("unshare", "--map-root-user", "softhca", "run", "/usr/bin/python3",
                          "tests/run_tests.py", "--dev", "softhca0", "-v").wait(timeout=600).stderr

    total = int(re.search(r"^Ran (\d+) tests", report, re.MULTILINE)[1])
    skips = re.findall(r"skipped ['\"](.*)['\"]$", report, re.MULTILINE)
    assert [reason for reason in skips if not KNOWN_SKIPS.search(reason)] == []
    assert f"OK (skipped={len(skips)})" in report
    assert total - len(skips) >= PASSES_WANTED[mode]

    counters = fabric.counters()
    assert counters["received_messages"] > 0
    assert counters["cm_received_messages"] > 0


MLX5_PASSES_WANTED = 19


@pytest.mark.slow
@pytest.mark.unsanitized
def test_mlx5_files(fabric, tmp_path):
    """docs/mlx5.md has the reasons for the skips."""
    unpack(find_suite(tmp_path), fabric.directory / "tests", lambda name: True)
    modules = sorted(file.stem for file in fabric.directory.glob("tests/test_mlx5*.py"))
    report = fabric.run("/usr/bin/python3", "tests/run_tests.py", "--dev", "mlx5_0", "-v", *modules,
                        options=["--mlx5"], check=False).stderr

    total = int(re.search(r"^Ran (\d+) tests", report, re.MULTILINE)[1])
    skips = int(re.search(r"skipped=(\d+)", report)[1])
    assert not re.search(r"^(FAIL|ERROR): ", report, re.MULTILINE), report
    assert total - skips >= MLX5_PASSES_WANTED, report
