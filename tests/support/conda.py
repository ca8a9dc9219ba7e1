"""Programs from conda-forge, in a directory that the test user can read."""
import contextlib
import shutil
import subprocess

import pytest

from fabrics import ROOT, make_user_directory


def need_micromamba():
    if not shutil.which("micromamba"):
        pytest.skip("needs micromamba, to install from conda-forge")


@contextlib.contextmanager
def conda_forge(*packages):
    """Yields their prefix."""
    need_micromamba()
    directory = make_user_directory()
    try:
        subprocess.run(["micromamba", "create", "--yes", "--quiet", "--prefix", directory / "env",
                        "--channel", "conda-forge", *packages], check=True, timeout=900)
        yield directory / "env"
    finally:
        shutil.rmtree(directory)


def build_collectives(prefix):
    """Puts our checked MPI program among those of the MPI that is there."""
    subprocess.run(["cc", "-O2", ROOT / "tests/programs/mpi_collectives.c", "-o",
                    prefix / "bin/mpi_collectives", f"-I{prefix}/include", f"-L{prefix}/lib",
                    f"-Wl,-rpath,{prefix}/lib", "-lmpi"], check=True)
