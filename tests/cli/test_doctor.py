"""softhca doctor."""
import re
import subprocess

import pytest


def verdicts(process):
    """By subject. The status must say whether there is a problem."""
    lines = re.findall(r"^(\w+) +([^:]+): (.*)$", process.stdout, re.MULTILINE)
    assert process.returncode == any(verdict == "problem" for verdict, _, _ in lines), process
    return {subject: f"{verdict} {text}" for verdict, subject, text in lines}


def test_a_good_machine(fabric):
    said = verdicts(fabric.softhca("doctor", "ibv_devinfo"))
    interface = fabric.run("ls", "/sys/class/infiniband/softhca0/device/net").stdout.strip()
    assert f" is on {interface}, " in said["interface"]
    assert said["fabric"].startswith(f"ok {fabric.path} is private")
    assert said["/usr/bin/ibv_devinfo"] == "ok it can be served"


def test_direct_copies_are_as_the_library_finds_them(make_fabric):
    for fabric in make_fabric(), make_fabric("seccomp"):
        said = verdicts(fabric.run("softhca", "doctor"))["direct copies"]
        server, _ = fabric.pair(["ibv_rc_pingpong", "-g", 0, "-n", 1, "-p", "{port}"],
                                options=["--log", "calls"])
        assert said.startswith("note refused") == ("through rings alone" in server.stderr)
    assert said.startswith("note refused")


@pytest.mark.parametrize("script, subject, expected", [
    ("ulimit -f 9999; softhca doctor", "file size", "problem .* raise 'ulimit -f'"),
    ("ulimit -f 9999; softhca doctor", "library", "problem"),
    pytest.param("ulimit -v 200000; softhca doctor", "address space", "problem .* 'ulimit -v'",
                 marks=pytest.mark.unsanitized),
    ("ulimit -n 100; softhca doctor", "open files", "note 100, .* 'ulimit -n'"),
    ("softhca doctor --fabric /absent/x", "fabric", "problem /absent/x"),
    ("softhca doctor --net absent0", "interface", "problem"),
    ("softhca doctor absent", "absent", "problem there is no such command"),
    ("softhca doctor /etc/passwd", "/etc/passwd", "problem it is neither"),
    ("softhca doctor /etc", "/etc", "problem it cannot be read"),
    ("softhca doctor ldd", "/usr/bin/ldd", "note it is a script"),
    ("softhca doctor /sbin/ldconfig", "/sbin/ldconfig", "problem it is linked statically"),
    ("softhca doctor /usr/bin/passwd", "/usr/bin/passwd", "problem .* 'softhca enable'"),
    pytest.param("softhca doctor prometheus-node-exporter", "/usr/bin/prometheus-node-exporter",
                 "note .* 'softhca sysfs'", marks=pytest.mark.slow),
    ("cp /bin/true .; patchelf --add-needed libgone.so true; softhca doctor ./true", "./true",
     "problem it needs libgone.so,"),
])
def test_an_obstacle_is_named(fabric, script, subject, expected):
    assert re.match(expected, verdicts(fabric.spawn("sh", "-c", script).wait(False))[subject])


def test_a_program_with_libibverbs_built_in(fabric):
    source = ("#include <infiniband/verbs.h>\n"
              "int main(void) { int count = 0; ibv_get_device_list(&count); return !count; }")
    subprocess.run(["cc", "-xc", "-", "-o", fabric.directory / "it's", "-l:libibverbs.a",
                    "-lnl-route-3", "-lnl-3"], input=source, text=True, check=True)
    assert fabric.run("./it's", check=False).returncode == 1
    said = verdicts(fabric.softhca("doctor", "./it's", check=False))
    assert said["./it's"].startswith("problem it has libibverbs built in")
