"""The umad and issm devices, and bad datagrams, by the raw calls of umad_cases.py."""
import re
import shutil
from pathlib import Path

import pytest

CASES = Path(__file__).with_name("umad_cases.py")


@pytest.mark.parametrize("case", re.findall(r"^def case_(\w+)", CASES.read_text(), re.M))
def test_case(make_fabric, case):
    fabric = make_fabric("infiniband")
    shutil.copy(CASES, fabric.directory)
    process = fabric.run("python3", "-S", CASES.name, case, options=["--devices", "2"])
    assert process.stdout == "passed\n"


def test_roce_has_no_such_devices(fabric):
    for path in "/dev/infiniband/umad0", "/dev/infiniband/issm0", "/sys/class/infiniband_mad":
        assert "No such file" in fabric.run("cat", path, check=False).stderr
