"""rdma-core's Python suite in a guest, since a test may not reserve this machine's huge pages."""
import json
import os
import shutil
import subprocess

import pytest

from fabrics import ROOT
from pyverbs_suite import find_suite, tally, unpack

IN_GUEST = """
echo 16 >/proc/sys/vm/nr_hugepages
./softhca run python3 -B tests/run_tests.py --dev softhca0 -v >/dev/null
./softhca counters --json
"""


@pytest.mark.slow
@pytest.mark.thorough
def test_only_the_tests_for_a_gpu_are_skipped(build, tmp_path):
    for file in build.softhca, build.library:
        shutil.copy(file, tmp_path)
    unpack(find_suite(tmp_path), tmp_path / "tests")
    run = subprocess.run([ROOT / "tests/guest/rxe-vm", "--", "sh", "-ec", IN_GUEST], cwd=tmp_path,
                         env=os.environ | {"RXE_VM_TIMEOUT": "1500"}, capture_output=True,
                         text=True)
    assert run.returncode == 0, run.stderr

    passes, skips = tally(run.stderr)
    assert [reason for reason in skips if "/dev/dri" not in reason] == []
    assert passes >= 160
    assert json.loads(run.stdout)["softhca0"]["received_messages"] > 0
