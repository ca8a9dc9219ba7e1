"""An installed softhca does the main job, wherever it is and with its sources gone."""
import contextlib
import json
import os
import shutil
from pathlib import Path

import pytest

from fabrics import BUILD, ROOT
from processes import Process

BUILD_TIMEOUT = 900


def run_as_caller(*command, cwd):
    """Without the variables through which the make that started the tests would steer it."""
    environment = {name: value for name, value in os.environ.items()
                   if not name.startswith(("BUILD", "MAKE", "MESON"))}
    with contextlib.closing(Process(command, cwd=cwd, env=environment)) as process:
        return process.wait(timeout=BUILD_TIMEOUT).stdout


def assert_works(fabric, prefix):
    """Goes through a link to the command, since a colon cannot stand in PATH."""
    links = fabric.directory / "links"
    links.mkdir()
    (links / "softhca").symlink_to(prefix / "bin/softhca")
    fabric.environment["PATH"] = f"{links}:/usr/bin:/bin"

    mapped = [line.split(None, 5)[5]
              for line in fabric.run("cat", "/proc/self/maps").stdout.splitlines()
              if line.endswith("libsofthca.so")]
    assert mapped and all(Path(file).is_relative_to(prefix) for file in mapped)
    preloaded = Path(fabric.run("printenv", "LD_PRELOAD").stdout.strip().split(":")[-1])

    fabric.pair(["ib_send_bw", "-F", "-p", "{port}"])
    assert fabric.counters()["received_messages"] == 1000
    fabric.run("softhca", "conform", "device")
    assert list(prefix.glob("share/man/man1/softhca.1*"))
    if preloaded.is_symlink():
        shutil.rmtree(preloaded.parent)


@pytest.mark.parametrize("name", ["plain", "with space", "with:colon", "with$LIB"])
def test_installation_can_be_moved_to_any_prefix(fabric, name):
    staging, prefix = fabric.directory / "staging", fabric.directory / name
    run_as_caller("meson", "install", "--no-rebuild", "--destdir", staging, cwd=BUILD)
    options = json.loads((BUILD / "meson-info/intro-buildoptions.json").read_text())
    built_for = next(option["value"] for option in options if option["name"] == "prefix")
    Path(f"{staging}{built_for}").rename(prefix)
    assert_works(fabric, prefix)


@pytest.fixture
def clone(fabric):
    if not (ROOT / ".git").exists():
        pytest.skip("these sources are not a git checkout")
    run_as_caller("git", "clone", "--quiet", ROOT.as_uri(), "clone", cwd=fabric.directory)
    return fabric.directory / "clone"


@pytest.mark.slow
def test_clone_installs_and_runs_without_the_checkout(fabric, clone):
    prefix = fabric.directory / "my prefix"
    run_as_caller("make", "install", f"PREFIX={prefix}", cwd=clone)
    shutil.rmtree(clone)
    assert_works(fabric, prefix)


@pytest.mark.slow
def test_debian_package(fabric, clone):
    run_as_caller("make", "deb", "DEB_BUILD_OPTIONS=noopt", cwd=clone)  # the test above optimises
    [package] = clone.glob("build/deb/softhca_*.deb")
    assert "Inst softhca" in run_as_caller("apt-get", "--simulate", "--reinstall", "install",
                                           package, cwd=clone)
    run_as_caller("dpkg-deb", "--extract", package, "root", cwd=fabric.directory)
    shutil.rmtree(clone)
    assert_works(fabric, fabric.directory / "root/usr")


def test_demo(fabric):
    script = shutil.copy(ROOT / "scripts/demo", fabric.directory)
    assert "100000 iters in" in fabric.spawn(script, fabric.build.softhca).wait().stdout
