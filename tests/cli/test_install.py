"""An installed softhca does the main job, wherever it is and with its sources gone."""
import contextlib
import json
import os
import re
import shutil
import subprocess
from pathlib import Path

import pytest
import yaml

from conda import conda_forge, need_micromamba
from fabrics import BUILD, ROOT
from private_etc import PrivateEtc
from processes import Process, free_port

BUILD_TIMEOUT = 900


def run_as_caller(*command, cwd, env=None):
    """Without the variables through which the make that started the tests would steer it."""
    environment = {name: value for name, value in os.environ.items()
                   if not name.startswith(("BUILD", "MAKE", "MESON"))}
    with contextlib.closing(Process(command, cwd=cwd, env=environment | (env or {}))) as process:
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
    for pattern in "man/man1/softhca.1*", "bash-completion/completions/softhca", "zsh/*/_softhca":
        assert list(prefix.glob(f"share/{pattern}"))
    if preloaded.is_symlink():
        shutil.rmtree(preloaded.parent)


def install_build(prefix):
    staging = prefix.with_name("staging")
    run_as_caller("meson", "install", "--no-rebuild", "--destdir", staging, cwd=BUILD)
    options = json.loads((BUILD / "meson-info/intro-buildoptions.json").read_text())
    built_for = next(option["value"] for option in options if option["name"] == "prefix")
    Path(f"{staging}{built_for}").rename(prefix)
    return prefix


@pytest.mark.parametrize("name", ["plain", "with space", "with:colon", "with$LIB"])
def test_installation_can_be_moved_to_any_prefix(fabric, name):
    assert_works(fabric, install_build(fabric.directory / name))


@pytest.fixture
def clone(fabric):
    if not (ROOT / ".git").exists():
        pytest.skip("these sources are not a git checkout")
    run_as_caller("git", "clone", "--quiet", ROOT.as_uri(), "clone", cwd=fabric.directory)
    return fabric.directory / "clone"


@pytest.mark.slow
@pytest.mark.thorough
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
    package = shutil.move(package, fabric.directory)
    shutil.rmtree(clone)
    assert_works(fabric, fabric.directory / "root/usr")
    assert_removal_disables(fabric.build, f"dpkg --install {package}", "dpkg --remove softhca")


def assert_removal_disables(build, install, remove):
    with contextlib.closing(PrivateEtc(build)) as machine:
        machine.path = "/usr/bin:/usr/sbin"
        machine.run(f"{install}; softhca enable; {install}")
        machine.ping_pong()
        machine.run(remove)
        assert not {"ld.so.preload", "softhca.conf"} & set(machine.changes())


@pytest.mark.slow
@pytest.mark.thorough
def test_rpm_package(fabric, clone):
    run_as_caller("make", "rpm", cwd=clone)
    [package] = clone.glob("build/rpm/RPMS/*/softhca-[0-9]*.rpm")
    package = shutil.move(package, fabric.directory)
    shutil.rmtree(clone)
    run_as_caller("sh", "-ec", f"mkdir root; rpm2archive - <{package} | tar -xzC root",
                  cwd=fabric.directory)
    assert_works(fabric, fabric.directory / "root/usr")
    rpm = "rpm --dbpath /opt/rpm --nodeps"
    assert_removal_disables(fabric.build, f"{rpm} --upgrade --force {package}",
                            f"{rpm} --erase softhca")


def test_the_rpm_has_the_commands_version(fabric):
    version = re.search(r"^Version: +(.*)", (ROOT / "packaging/softhca.spec").read_text(), re.M)[1]
    assert fabric.softhca("--version").stdout == f"softhca {version}\n"


@pytest.mark.slow
@pytest.mark.thorough
def test_tarball_needs_only_an_old_glibc(fabric, clone):
    need_micromamba()
    run_as_caller("make", "tarball", cwd=clone)
    [tarball] = clone.glob("build/tarball/*.tar.gz")
    run_as_caller("tar", "-xf", tarball, cwd=fabric.directory)
    [prefix] = fabric.directory.glob("softhca-*")
    [loader] = clone.glob("build/tarball/compiler/*/sysroot/lib64/ld-2.28.so")
    library = prefix / "lib/softhca/libsofthca.so"
    on_old_glibc = run_as_caller(loader, "--inhibit-cache", "--library-path", loader.parent,
                                 prefix / "bin/softhca", "--version", cwd=clone,
                                 env={"LD_PRELOAD": str(library), "LD_BIND_NOW": "1"})
    assert on_old_glibc.startswith("softhca ")
    shutil.rmtree(clone)

    for file in prefix / "bin/softhca", library, *prefix.glob("libexec/softhca/*"):
        headers = run_as_caller("objdump", "-p", file, cwd=prefix).partition("Dynamic Section")[2]
        needed = set(re.findall(r"NEEDED +lib(\w+)", headers)) - {"c", "dl", "m", "pthread", "rt"}
        assert needed <= ({"ibverbs", "rdmacm"} if file.parent.parent.name == "libexec" else set())
        assert max(map(int, re.findall(r"GLIBC_2\.(\d+)", headers))) <= 28
        assert "PATH" not in headers
    assert_works(fabric, prefix)


def play_action(run, directory, action_path=ROOT, **inputs):
    """Runs the steps as a runner would. Returns what they add to later steps' environment."""
    action = yaml.safe_load((action_path / "action.yml").read_text())
    inputs = {name: given["default"] for name, given in action["inputs"].items()} | inputs
    runner = {"RUNNER_TEMP": str(directory), "GITHUB_ACTION_PATH": str(action_path),
              "GITHUB_ENV": f"{directory}/env", "GITHUB_PATH": f"{directory}/path"}
    for step in action["runs"]["steps"]:
        assert set(step) == {"name", "shell", "env", "run"} and "${{" not in step["run"]
        variables = {name: str(inputs[re.fullmatch(r"\${{ inputs\.(\w+) }}", value)[1]])
                     for name, value in step["env"].items()}
        (directory / "step").write_text(step["run"])
        run([step["shell"], "--noprofile", "--norc", "-eo", "pipefail", f"{directory}/step"],
            runner | variables)
    lines = (directory / "env").read_text().splitlines() if (directory / "env").exists() else []
    return dict(line.split("=", 1) for line in lines) | {
        "PATH": (directory / "path").read_text().strip() + ":/usr/bin:/bin"}


def assert_later_steps_have_it(fabric, environment):
    port = free_port()
    command = ["ibv_rc_pingpong", "-d", "softhca1", "-g", 0, "-n", 10, "-p", port]
    server = fabric.spawn(*command, env=environment)
    server.wait_for_listener(port)
    fabric.spawn(*command, "127.0.0.1", env=environment).wait()
    server.wait()
    counters = json.loads(fabric.softhca("counters", "--json", env=environment).stdout)
    assert counters["softhca1"]["received_messages"] == 20
    assert f"{fabric.directory}/softhca/" in environment["LD_PRELOAD"]


@pytest.fixture
def packed_build(fabric):
    subprocess.run(["tar", "-cf", "packed.tar", "--remove-files",
                    install_build(fabric.directory / "packed").name], cwd=fabric.directory,
                   check=True)
    return fabric.directory / "packed.tar"


def test_action_with_a_tarball(fabric, packed_build):
    environment = play_action(lambda command, env: fabric.spawn(*command, env=env).wait(),
                              fabric.directory, tarball=packed_build,
                              options="--devices 2\n--fabric './my fabric'")
    assert_later_steps_have_it(fabric, environment)
    assert (fabric.directory / "my fabric/claims").exists()


def test_action_for_the_whole_runner(fabric, packed_build):
    with contextlib.closing(PrivateEtc(fabric.build)) as machine:
        play_action(lambda command, env: machine.run(" ".join(command), env=env), fabric.directory,
                    tarball=packed_build, enable="True")
        shutil.rmtree(fabric.directory / "softhca")
        machine.ping_pong()


@pytest.mark.slow
@pytest.mark.thorough
def test_action_builds_its_sources(fabric, clone):
    def run(command, env):
        run_as_caller(*command, cwd=fabric.directory,
                      env=env | {"SOFTHCA_FABRIC": f"{fabric.directory}/callers"})

    environment = play_action(run, fabric.directory, clone, options="--devices 2")
    for directory in clone, *fabric.directory.glob("softhca-build*"):
        shutil.rmtree(directory)
    assert_later_steps_have_it(fabric, environment | {"SOFTHCA_FABRIC": str(fabric.path)})


@pytest.mark.slow
def test_workflow_and_action_pass_their_linters(clone, tmp_path):
    """actionlint reads the action through the workflow that uses it, but not its scripts."""
    with conda_forge("actionlint") as prefix:
        assert run_as_caller(prefix / "bin/actionlint", cwd=clone) == ""
    for step in yaml.safe_load((clone / "action.yml").read_text())["runs"]["steps"]:
        (tmp_path / "step").write_text(step["run"])
        run_as_caller("shellcheck", "--shell=bash", tmp_path / "step", "packaging/tarball",
                      cwd=clone)


def test_demo(fabric):
    script = shutil.copy(ROOT / "scripts/demo", fabric.directory)
    assert "100000 iters in" in fabric.spawn(script, fabric.build.softhca).wait().stdout
