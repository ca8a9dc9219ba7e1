"""The softhca command: its options, its environment and its errors."""
import json
import os
import re
import shutil
import signal

import pytest

from fabrics import ROOT


def assert_refused(process, status, *words):
    assert (process.returncode, process.stdout) == (status, "")
    assert re.fullmatch(r"softhca: [^\n]+\n", process.stderr)
    for word in words:
        assert word in process.stderr


def environment_of(process):
    return dict(line.split("=", 1) for line in process.stdout.splitlines())


def commands(fabric):
    return re.findall(r"^  (\w+) ", fabric.softhca("--help").stdout, re.MULTILINE)


def test_version_is_the_package_version(fabric):
    version = re.match(r"softhca \((.*?)\)", (ROOT / "debian/changelog").read_text())[1]
    assert fabric.softhca("--version").stdout == f"softhca {version}\n"


def test_every_command_has_help(fabric):
    assert {"run", "env", "counters", "conform"} <= set(commands(fabric))
    for command in commands(fabric):
        assert f"softhca {command}" in fabric.softhca(command, "--help").stdout


def test_man_page_has_every_command_and_setting(fabric):
    page = (ROOT / "docs/softhca.1").read_text().replace("\\-", "-")
    settings = re.findall(r"--[\w-]+|SOFTHCA_\w+", fabric.softhca("run", "--help").stdout)
    assert "SOFTHCA_FABRIC" in settings
    for text in [f"softhca {command}" for command in commands(fabric)] + settings:
        assert text in page


@pytest.mark.parametrize("arguments, words", [
    ("", ["no command"]),
    ("frobnicate", ["unknown command", "frobnicate"]),
    ("--frobnicate", ["unknown option", "--frobnicate"]),
    ("run", ["no command"]),
    ("run --", ["no command"]),
    ("run --fab x true", ["unknown option", "--fab"]),
    ("run --fabric", ["--fabric", "needs a value"]),
    ("run --fabric= true", ["--fabric", "1 to 64"]),
    (f"run --fabric {'x' * 65} true", ["--fabric", "1 to 64"]),
    ("run --devices 0 true", ["--devices", "1 to 16"]),
    ("run --devices=17 true", ["--devices", "17"]),
    ("run --devices 2x true", ["--devices", "2x"]),
    ("run --link pigeon true", ["--link", "pigeon", "ring"]),
    ("env --log loud", ["--log", "loud", "quiet"]),
    ("env true", ["unexpected argument", "true"]),
    ("bench teleport", ["unknown operation", "teleport"]),
    ("counters --devices 2", ["unknown option", "--devices"]),
])
def test_bad_usage_gets_one_line(fabric, arguments, words):
    assert_refused(fabric.softhca(*arguments.split(), check=False), 2, *words)


@pytest.mark.parametrize("command", ["run true", "env", "counters"])
def test_bad_variable_gets_one_line(fabric, command):
    process = fabric.softhca(*command.split(), env={"SOFTHCA_LINK": "pigeon"}, check=False)
    assert_refused(process, 2, "SOFTHCA_LINK", "pigeon")


def test_commands_that_cannot_start_get_a_shell_s_status(fabric):
    assert_refused(fabric.run("no-such-command", check=False), 127, "no-such-command")
    assert_refused(fabric.run("./absent", check=False), 127, "./absent")
    assert_refused(fabric.run("/etc/passwd", check=False), 126, "Permission denied")


def test_run_becomes_the_command(fabric):
    process = fabric.run("sh", "-c", "echo $$; exit 42", check=False)
    assert (process.stdout, process.returncode) == (f"{process.pid}\n", 42)
    assert fabric.run("sh", "-c", "kill $$", check=False).returncode == -signal.SIGTERM


def test_options_end_at_the_command(fabric):
    assert fabric.softhca("run", "echo", "--link", "--help").stdout == "--link --help\n"


def test_option_overrides_its_variable(fabric):
    process = fabric.run("env", options=["--devices=3"], env={"SOFTHCA_DEVICES": "many"})
    assert environment_of(process)["SOFTHCA_DEVICES"] == "3"


def test_nested_run_inherits_and_adds_nothing_twice(fabric):
    outer = environment_of(fabric.run("env", options=["--devices", "2"]))
    nested = fabric.run("softhca", "run", "--link", "ring", "env", options=["--devices", "2"])
    assert environment_of(nested) == {**outer, "SOFTHCA_LINK": "ring"}


@pytest.mark.unsanitized
def test_inherited_preloads_and_sanitizer_options_are_kept(fabric):
    inherited = {"LD_PRELOAD": "libm.so.6 libdl.so.2", "ASAN_OPTIONS": "detect_leaks=0"}
    seen = environment_of(fabric.run("env", env=inherited))
    assert seen["LD_PRELOAD"] == f"libm.so.6:libdl.so.2:{fabric.build.library}"
    assert seen["ASAN_OPTIONS"] == "detect_leaks=0:verify_asan_link_order=0"


def test_fabric_directory_is_made_absolute(fabric):
    for name, expected in ("./here", f"{fabric.directory}/./here"), ("here", "here"):
        seen = environment_of(fabric.run("env", options=["--fabric", name]))
        assert seen["SOFTHCA_FABRIC"] == expected


def test_env_gives_a_shell_the_environment_of_run(fabric):
    name = f"{fabric.directory}/it's a \"$name\""
    script = 'eval "$(softhca env --fabric "$0" --devices 2)" && '
    exported = fabric.spawn("sh", "-c", script + "env", name).wait()
    entered = fabric.run("sh", "-c", "env", options=["--fabric", name, "--devices", "2"])
    assert environment_of(exported) == environment_of(entered)
    assert "softhca1" in fabric.spawn("sh", "-c", script + "ibv_devices", name).wait().stdout


def test_output_that_cannot_be_written_is_an_error(fabric):
    process = fabric.spawn("sh", "-c", "softhca env >/dev/full").wait(check=False)
    assert_refused(process, 1, "No space left")


def test_missing_library_is_named(fabric):
    alone = shutil.copy(fabric.build.softhca, fabric.directory)
    assert_refused(fabric.spawn(alone, "run", "true").wait(check=False), 1, "libsofthca.so")


def test_counters_of_a_new_fabric_are_zero(fabric):
    devices = json.loads(fabric.softhca("counters", "--json", env={"SOFTHCA_DEVICES": "2"}).stdout)
    assert list(devices) == ["softhca0", "softhca1"]
    assert set(devices["softhca1"].values()) == {0}


def test_counters_read_the_named_fabric_as_text(make_fabric):
    used, other = make_fabric(), make_fabric()
    used.pair(["ibv_rc_pingpong", "-g", 0, "-n", 10, "-p", "{port}"])
    device, *lines = other.softhca("counters", "--fabric", used.path).stdout.splitlines()
    counters = {name: int(value) for name, value in map(str.split, lines)}
    assert (device, counters["received_messages"]) == ("softhca0", 20)
    assert counters == used.counters()


@pytest.mark.slow
@pytest.mark.skipif(len(os.sched_getaffinity(0)) < 2, reason="needs two CPUs")
def test_bench_reports_what_it_sent(fabric):
    rows = json.loads(fabric.softhca("bench", "--json", "read", "fetch_add").stdout)
    assert [(row["operation"], row["bytes"]) for row in rows] == [
        *(("read", 4**power) for power in range(12)), ("fetch_add", 8)]
    for row in rows:
        latency = row["latency_us"]
        assert 0 < latency["minimum"] <= latency["median"] <= latency["percentile_99"]
        assert latency["minimum"] <= latency["average"] <= latency["maximum"]
        assert row["bytes_per_second"] > 0
    assert fabric.counters()["sent_bytes"] >= 200 * sum(row["bytes"] for row in rows)


def test_counters_of_a_bad_directory_get_one_line(fabric):
    assert_refused(fabric.softhca("counters", "--fabric", "/absent/x", check=False), 1, "/absent/x")
