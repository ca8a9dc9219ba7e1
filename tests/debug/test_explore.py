"""softhca explore, and replay files. test_gallery.py has a program for each kind of bug."""
import json
import os
import re
import signal

import pytest

from processes import wait_until

BUGGY = "flag_on_another_qp"
# As the first release with replay files wrote it.
VERSION_1 = f"softhca replay 1\nwait 100ms\n\n# the WRITE\nlate-start {BUGGY}-0000.1 qp0 0\n"
FAILED = "words[DATA] == 42"


def explore(fabric, *arguments, **env):
    return fabric.softhca("explore", *arguments, check=False, env=env)


def test_a_failing_schedule_is_said_in_words_and_repeats(fabric):
    (fabric.directory / "explore.replay").write_text("earlier")
    process = explore(fabric, "--", BUGGY)
    assert process.returncode == 1 and "softhca: explore: run 2 of 100" in process.stderr
    place = rf"pair.c:\d+ < {BUGGY}.c:\d+"
    assert re.search(f"the WRITE on QP A, posted at {place}, landed after the later WRITE on QP B, "
                     f"at {place}", process.stdout)
    assert FAILED in process.stdout
    assert (fabric.directory / "explore.replay").read_text() == "earlier"
    again = fabric.spawn("sh", "-c", process.stdout.splitlines()[-1]).wait(check=False)
    assert "explore-2.replay" in process.stdout and FAILED in again.stderr


@pytest.mark.slow
def test_a_hang_is_shrunk_to_its_one_departure(fabric):
    process = explore(fabric, "--json", "--output", "hang", "--timeout", "1.5", "races",
                      "hangs_on_the_eleventh")
    failure = json.loads(process.stdout)["failure"]
    assert failure["hung"] and failure["failed_replays"] == failure["replays"]
    [departure] = failure["departures"]
    assert (departure["kind"], departure["request"]) == ("late-start", 10)
    assert " qp0 10\n" in (fabric.directory / "hang").read_text()


@pytest.mark.parametrize("case, departure", [
    ("done_before_read", "late-read {} qp0 0"),
    ("noted_after_posting", "pause-after-send {} qp0 0"),
    ("receive_noted_after_posting", "pause-after-receive {} qp1 0"),
    ("expects_the_receive", "late-receive-completion {} qp1 0"),
    ("arms_after_polling", "pause-before-arming {} cq1 0"),
])
def test_each_departure_is_offered_and_has_its_effect(fabric, case, departure):
    """The gallery has the other kinds."""
    file, trace = fabric.directory / "file", fabric.directory / "file.trace"
    file.touch()
    trace.touch()
    trace.chmod(0o666)
    fabric.run("races", case, options=["--replay", file], check=False)
    line = re.search(departure.format(r"\S+"), trace.read_text())[0]
    file.write_text(f"wait 300ms\n{line}")
    process = fabric.run("races", case, options=["--replay", file], check=False)
    assert process.returncode == 1 and re.match(r"line \d+: ", process.stderr)


def replay(fabric, text):
    (fabric.directory / "file").write_bytes(text.encode())
    return fabric.run("env", "-C", "/", BUGGY, options=["--replay", "file"], check=False)


@pytest.mark.parametrize("text", [
    VERSION_1, "\ufeff" + VERSION_1.upper().replace("\n", "  \r\n\r\n").replace(" ", " \t"),
    VERSION_1.split("\n", 1)[1].rstrip()], ids=["as written", "as typed", "no header"])
def test_replay_files_open(fabric, text):
    assert FAILED in replay(fabric, text).stderr


@pytest.mark.parametrize("text, words", [
    ("softhca replay 2", "expected 'softhca replay 1'"),
    ("wait 1h", "1ms to 10000ms"), ("\n\nlate", "line 3"),
    ("late-start app qp 0", "a queue such as qp0"), ("late-start a qp0 0\n" * 257, "at most 256"),
], ids=range(5))
def test_bad_replay_files_are_refused(fabric, text, words):
    process = replay(fabric, text)
    assert process.returncode == 2 and words in process.stderr


@pytest.mark.parametrize("script, words", [
    ("echo broken; exit 4", "exits with 4 with no departure at all.\nIts output ends:\n  | broken"),
    ("kill -TERM $$", "is killed by signal 15"), ("true", "posts no request"),
    (f"{BUGGY} mended && mkdir once", "with no departure at all, though not every time"),
])
def test_what_cannot_be_explored_is_reported_as_that(fabric, script, words):
    process = explore(fabric, "sh", "-c", script)
    assert process.returncode == 3 and words in process.stdout
    assert not list(fabric.directory.glob("*.replay"))


@pytest.mark.parametrize("is_interrupted", [False, True])
def test_nothing_is_left_behind(fabric, is_interrupted):
    (scratch := fabric.directory / "tmp").mkdir()
    scratch.chmod(0o777)
    pid = fabric.directory / "pid"
    process = fabric.spawn(
        "softhca", "explore", "--timeout", "60" if is_interrupted else "2", "sh", "-c",
        "setsid sleep 100 & echo $! >pid; wait", env={"TMPDIR": str(scratch)})
    wait_until(lambda: pid.exists() and pid.read_text().endswith("\n"), process)
    if is_interrupted:
        os.kill(process.pid, signal.SIGTERM)
    process.wait(check=False)
    assert "interrupted" in process.stderr if is_interrupted else "hangs" in process.stdout
    assert not os.path.exists(f"/proc/{int(pid.read_text())}") and not list(scratch.iterdir())


def test_a_finding_of_strict_is_a_failure(fabric):
    process = explore(fabric, "--strict", "fence_on_the_read")
    assert process.returncode == 3 and "missing-fence" in process.stdout


@pytest.mark.parametrize("arguments, words", [
    ([], "no command"), (["--runs", "0", "true"], "from 2 to"), (["--runs"], "needs a value"),
    (["--timeout=soon", "true"], "expected seconds"), (["--replay", "x", "true"], "unknown option"),
    (["--output", "/nowhere/x", "true"], "cannot write"), (["--suppress", "x", "true"], "No such"),
])
def test_bad_arguments(fabric, arguments, words):
    process = explore(fabric, *arguments)
    assert process.returncode == 2 and words in process.stderr
