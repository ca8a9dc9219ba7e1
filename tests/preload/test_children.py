"""The adapter stays on: in children with a cleared environment, and under a bundled libibverbs."""
import shutil
import subprocess
from pathlib import Path

import pytest

pytestmark = pytest.mark.unsanitized  # such a child has no sanitizer in front of the library

# Starts a command in each way that libc has, with nothing in its environment.
EVERY_START = """
import ctypes, os, subprocess
libc, path = ctypes.CDLL(None), b"/bin/sh"
script = b"echo $0 /sys/class/infiniband/*1 \\"it's\\" $SOFTHCA_FABRIC"
words = (b"sh", b"-c", script, None)
argv, empty = (ctypes.c_char_p * 4)(*words), (ctypes.c_char_p * 1)()
subprocess.run(words[:3], env={})
for spawn in os.posix_spawn, os.posix_spawnp:
    os.waitpid(spawn(path, words[:3], {}), 0)
libc.clearenv()
fd = os.open(path, os.O_RDONLY)
for name, *arguments in [
    ("execve", path, argv, None), ("execvpe", b"sh", argv, empty), ("execv", path, argv),
    ("execvp", b"sh", argv), ("execl", path, *words), ("execlp", b"sh", *words),
    ("execle", path, *words, empty), ("fexecve", fd, argv, empty),
    ("execveat", -100, path, argv, empty, 0),
]:
    os.fork() or os._exit(libc[name](*arguments))
    os.wait()
assert libc.system(script + b"; exit 3") == 3 << 8
libc.popen.restype = ctypes.c_void_p
libc.pclose(ctypes.c_void_p(libc.popen(script, b"w")))
"""


def test_every_way_to_start_a_child(fabric):
    started = fabric.run("python3", "-c", EVERY_START, options=["--devices", 2])
    assert started.stdout.splitlines() == [
        f"sh /sys/class/infiniband/softhca1 it's {fabric.path}"] * 14


def test_a_cleared_environment_stays_in_the_fabric(fabric):
    fabric.pair(["env", "-i", "/usr/bin/ibv_rc_pingpong", "-g", 0, "-n", 10, "-p", "{port}"])
    assert fabric.counters()["received_messages"] == 20


@pytest.mark.parametrize("change, expected", [
    ("-i SOFTHCA_DEVICES=3", {"SOFTHCA_DEVICES": "3", "LD_PRELOAD": "{library}"}),
    ("-u SOFTHCA_DEVICES", {"SOFTHCA_DEVICES": None, "LD_PRELOAD": "{library}"}),
    ("-i LD_PRELOAD=libm.so.6", {"SOFTHCA_DEVICES": "2", "LD_PRELOAD": "libm.so.6:{library}"}),
    ("-i LD_PRELOAD=", {"SOFTHCA_DEVICES": None, "LD_PRELOAD": ""}),
])
def test_what_the_parent_chose_is_kept(fabric, change, expected):
    lines = fabric.run("env", *change.split(), "/usr/bin/env", options=["--devices", 2]).stdout
    seen = dict(line.split("=", 1) for line in lines.splitlines())
    assert len(seen) == len(lines.splitlines())
    assert {name: seen.get(name) for name in expected} == {
        name: value and value.format(library=fabric.build.library)
        for name, value in expected.items()}


def test_a_library_that_has_gone_is_not_named(fabric):
    copy = shutil.copy(fabric.build.library, fabric.directory)
    script = f"import os; os.remove('{copy}'); os.execve('/usr/bin/env', ['env'], {{}})"
    child = fabric.spawn("python3", "-c", script, env={"LD_PRELOAD": copy}).wait()
    assert (child.stdout, child.stderr) == ("", "")


def test_a_child_with_asan_starts_whatever_its_options(fabric):
    fabric.run("env", "-i", "ASAN_OPTIONS=detect_leaks=0",
               fabric.build.directory / "fork_client_asan")
    assert fabric.counters()["sent_bytes"] > 0


def test_libraries_that_a_wheel_bundles(fabric):
    """Renamed as auditwheel does it, with the same tool."""
    names = {"libibverbs.so.1": "libibverbs-3f2a9c01.so.1.14.44.0",
             "librdmacm.so.1": "librdmacm-77be01d2.so.1.3.44.0"}
    for name, hashed in names.items():
        stock = subprocess.check_output(["cc", f"-print-file-name={name}"], text=True).strip()
        shutil.copy(stock, fabric.directory / hashed)
        subprocess.run(["patchelf", "--set-soname", hashed, fabric.directory / hashed], check=True)
    program = Path(shutil.copy("/usr/bin/ib_send_bw", fabric.directory))
    for file in program, fabric.directory / names["librdmacm.so.1"]:
        for name, hashed in names.items():
            subprocess.run(["patchelf", "--replace-needed", name, hashed, file], check=True)
        subprocess.run(["patchelf", "--set-rpath", "$ORIGIN", file], check=True)
    assert all(name in fabric.spawn("ldd", program).wait().stdout for name in names.values())

    fabric.pair([program, "-R", "-F", "-n", 10, "-p", 7000], ready=lambda server: "LISTEN" in
                fabric.run("rdma", "resource", "show", "cm_id").stdout)
    sent = fabric.counters()["sent_bytes"]
    fabric.run("dlopen_client", fabric.directory / names["libibverbs.so.1"])
    assert 0 < sent < fabric.counters()["sent_bytes"]
