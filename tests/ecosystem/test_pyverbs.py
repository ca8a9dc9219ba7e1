"""rdma-core's own Python suite, as Debian ships it, less the files for one vendor's hardware."""
import re

import pytest

from pyverbs_suite import find_suite, tally, unpack

PASSES_WANTED = {"default": 157, "infiniband": 145}

# Every reason for which a test may be skipped. docs/outside-suite.md explains them.
KNOWN_SKIPS = re.compile("|".join([
    "by root on Ethernet",  # only on InfiniBand
    "/dev/dri",
    "access flags 514 is not",  # regions of persistent memory
    "[Hh]uge pages",
    "is InfiniBand , skip RoCE test",
]))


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

    passes, skips = tally(report)
    assert [reason for reason in skips if not KNOWN_SKIPS.search(reason)] == []
    assert passes >= PASSES_WANTED[mode]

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
