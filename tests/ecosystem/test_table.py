"""Each row of docs/programs.md that comes from a package."""
import contextlib
import json
import platform
import re
import subprocess
from pathlib import Path

import pytest

from conda import build_collectives, conda_forge
from fabrics import ROOT
from machines import lone_machine
from network import Unavailable

pytestmark = pytest.mark.unsanitized

# Where the tests' user is not root, it is root in the machine's namespace; and CPUs may be few.
FOR_MPIRUN = {"OMPI_ALLOW_RUN_AS_ROOT": "1", "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1",
              "OMPI_MCA_rmaps_base_oversubscribe": "1", "OMPI_MCA_mpi_yield_when_idle": "1",
              "PRTE_MCA_rmaps_default_mapping_policy": ":oversubscribe"}


def rows(source):
    lines = (ROOT / "docs/programs.md").read_text().partition("\n## ")[0].splitlines()
    table = [line[2:-2].split(" | ") for line in lines if line.startswith("| ")][2:]
    assert all(re.match("Debian 12 `|conda-forge `|Its sources$", row[1]) for row in table)
    return [pytest.param(re.findall("`(.*?)`", origin), version, re.findall("`(.*?)`", commands),
                         result.strip("`"), id=re.sub(r"\W+", "-", name))
            for name, origin, version, commands, result in table if origin.startswith(source)]


@pytest.fixture
def machine(build, fabric):
    """Alone on its network, so that the programs' own ports are free."""
    with contextlib.ExitStack() as stack:
        try:
            yield stack.enter_context(lone_machine(build))
        except Unavailable as reason:
            pytest.skip(str(reason))


def listens(machine):
    tables = Path(f"/proc/{machine.host.holder.pid}/net")
    return (any(" 0A " in (tables / name).read_text() for name in ("tcp", "tcp6")) or
            "LISTEN" in machine.run("rdma", "resource", "show", "cm_id").stdout)


def check(machine, commands, result):
    *servers, client = commands
    for server in servers:
        machine.start("sh", "-c", server, env=FOR_MPIRUN).wait_for(lambda: listens(machine))
    assert result in " ".join(machine.run("sh", "-c", client, env=FOR_MPIRUN).stdout.split())
    if re.search(r"127\.0\.0\.1(?!:)|mpi_collectives", client):
        assert machine.counters()["sent_messages"] >= 10


@pytest.mark.slow
@pytest.mark.parametrize("packages, version, commands, result", rows("Debian 12"))
def test_debian(machine, packages, version, commands, result):
    """A later Debian must give the same results."""
    if platform.freedesktop_os_release().get("VERSION_CODENAME") == "bookworm":
        installed = subprocess.check_output(["dpkg-query", "-Wf", "${Version}", packages[0]],
                                            text=True)
        assert re.match(rf"(\d+:)?{re.escape(version)}[-+]", installed)
    check(machine, commands, result)


@pytest.mark.slow
@pytest.mark.thorough
@pytest.mark.parametrize("packages, version, commands, result", rows("conda-forge"))
def test_conda_forge(machine, packages, version, commands, result):
    with conda_forge(f"{packages[0]}={version}", *packages[1:]) as prefix:
        [record] = prefix.glob(f"conda-meta/{packages[0]}-[0-9]*.json")
        assert json.loads(record.read_text())["version"] == version
        if "mpi_collectives" in commands[-1]:
            build_collectives(prefix)
        machine.environment["PATH"] = f"{prefix}/bin:{machine.environment['PATH']}"
        check(machine, commands, result)
