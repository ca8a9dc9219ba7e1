"""conda-forge's Open MPI 5 and MPICH, between two hosts."""
import contextlib
import os

import pytest

from conda import build_collectives, conda_forge

pytestmark = [pytest.mark.slow, pytest.mark.unsanitized]

# Stands in for ssh: hands the command to a shell that waits on the other host, and stays.
SSH = """#!/bin/sh
while [ "${1#-}" != "$1" ]; do shift; done
shift
echo "$@; echo >DIRECTORY/ended" >DIRECTORY/commands
read line <DIRECTORY/ended
"""


@contextlib.contextmanager
def installed(package):
    """Yields the programs of an MPI, with our collectives among them."""
    with conda_forge(package) as prefix:
        build_collectives(prefix)
        yield prefix / "bin"


def run_on_both_hosts(cluster, programs, *command, env=None):
    """The launcher and its helper on the other host run under softhca, and so their ranks do."""
    a, b = cluster.a, cluster.b
    for name in "commands", "ended":
        os.mkfifo(a.directory / name)
        (a.directory / name).chmod(0o666)
    (a.directory / "ssh").write_text(SSH.replace("DIRECTORY", str(a.directory)))
    (a.directory / "ssh").chmod(0o755)
    path = f"{a.directory}:{programs}:{a.environment['PATH']}"
    b.start("sh", a.directory / "commands", env={"TMPDIR": str(b.directory), "PATH": path})
    job = a.run(programs / "mpiexec", *command,
                env={"TMPDIR": str(a.directory), "PATH": path, **(env or {})})
    assert "2 ranks, 0 wrong elements" in job.stdout
    for machine in a, b:
        assert machine.counters()["sent_bytes"] > 100_000
        assert machine.received_from_network() > 20


def test_open_mpi_5_with_no_settings(cluster):
    as_root_in_a_namespace = {"OMPI_ALLOW_RUN_AS_ROOT": "1", "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1"}
    with installed("openmpi=5") as programs:
        run_on_both_hosts(cluster, programs, "--host", f"{cluster.a.ipv4},{cluster.b.ipv4}",
                          "mpi_collectives", env=as_root_in_a_namespace)


def test_mpich_over_libfabric(cluster):
    """It looks the device's PCI function up in the list that its launcher has made."""
    a, b = cluster.a, cluster.b
    with installed("mpich") as programs:
        run_on_both_hosts(cluster, programs, "-hosts", f"{a.ipv4},{b.ipv4}", "-localhost", a.ipv4,
                          "-launcher-exec", a.directory / "ssh", "-n", 2,
                          # Or both hosts, which share their files, would share a fabric.
                          "-genvlist", "MPIR_CVAR_CH4_NETMOD,FI_PROVIDER", "mpi_collectives",
                          env={"MPIR_CVAR_CH4_NETMOD": "ofi", "FI_PROVIDER": "verbs"})
