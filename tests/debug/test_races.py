"""--strict names each kind of race with both its sides, and is silent on sound programs."""
import json
import re

import pytest

from fabrics import ROOT

SOURCE = (ROOT / "tests/programs/races.c").read_text().splitlines()
# A sanitizer would stop the program at its faulty access.
STOPPED_EARLY = pytest.mark.unsanitized


def tags(site):
    """The comments on the lines of races.c that a site's stack goes through."""
    lines = [SOURCE[frame["line"] - 1] for frame in site["frames"]
             if frame.get("file", "").endswith("races.c")]
    return re.findall(r"/\* (.*) \*/$", "\n".join(lines), re.M)


def first_finding(fabric, case):
    path = fabric.directory / "found.json"
    process = fabric.start("races", case, options=["--findings", path])
    process.wait_for(lambda: path.exists() and path.read_text().endswith("\n"))
    return json.loads(path.read_text().splitlines()[0])


@pytest.mark.parametrize("case, kind, sides", [
    pytest.param("inline_after_fetch", "missing-fence", ["inline", "atomic"], marks=STOPPED_EARLY),
    ("asleep_in_epoll", "lost-wakeup", ["arming", "stranded"]),
    ("asleep_in_poll", "lost-wakeup", ["arming", "stranded"]),
    ("echo_after_reposting", "buffer-in-use", ["echo", "repost"]),
    ("writers_in_two_processes", "unordered-overlap", ["writer", "writer"]),
])
def test_both_sides_are_named(fabric, case, kind, sides):
    finding = first_finding(fabric, case)
    assert finding["kind"] == kind
    assert [tags(site)[0] for site in finding["sites"]] == sides


def test_a_queue_that_is_never_polled_is_checked_too(fabric):
    assert "it is unsignaled" in first_finding(fabric, "never_signaled")["message"]


def test_a_message_for_unmapped_memory_counts_once_it_is_polled(fabric):
    assert first_finding(fabric, "unmapped_while_posted")["kind"] == "stale-region"


TOUCHES = [("read_before_completion", "read", ["too early", "fetch"]),
           ("read_after_reposting", "read", ["too late", "repost"]),
           ("write_after_posting", "written", ["scribble", "source"])]


@STOPPED_EARLY
@pytest.mark.parametrize("case, role, sides", TOUCHES)
def test_the_access_itself_is_named(fabric, watchpoints, case, role, sides):
    finding = first_finding(fabric, case)
    assert (finding["kind"], finding["sites"][0]["role"]) == ("buffer-in-use", role)
    assert [tags(site)[0] for site in finding["sites"]] == sides


def line_of(tag):
    return 1 + next(i for i, line in enumerate(SOURCE) if line.endswith(f"/* {tag} */"))


@pytest.mark.unsanitized
@pytest.mark.parametrize("command, words", [(["races_asan"], "use-after-poison"),
                                            (["valgrind", "-q", "races"], "Invalid read")])
@pytest.mark.parametrize("case, sides", [(case, sides) for case, _, sides in TOUCHES[:2]])
def test_memory_checkers_catch_the_access(fabric, command, words, case, sides):
    report = fabric.run(*command, case, options=["--strict"], check=False).stderr
    assert words in report and f"races.c:{line_of(sides[0])}" in report


@pytest.mark.unsanitized  # a sanitizer allows no turns in one buffer
@pytest.mark.parametrize("case", ["sound_acknowledgements", "sound_threads", "sound_turns",
                                  "sound_teardown"])
def test_sound_programs_get_no_finding(fabric, case):
    assert fabric.run("races", case, options=["--strict"]).stderr == ""


@pytest.mark.unsanitized
@pytest.mark.parametrize("options", [[], ["--strict"]], ids=["plain", "strict"])
@pytest.mark.parametrize("command", [
    ["races_asan"], ["setarch", "-R", "races_tsan"],
    ["valgrind", "-q", "--leak-check=full", "races"]], ids=["asan", "tsan", "valgrind"])
def test_checkers_are_silent_on_a_sound_program(fabric, command, options):
    assert fabric.run(*command, "sound_threads", options=options).stderr == ""


@pytest.mark.parametrize("command", [
    ["races"], pytest.param(["races_asan"], marks=pytest.mark.unsanitized),
    pytest.param(["valgrind", "-q", "races"], marks=pytest.mark.unsanitized)],
    ids=["alone", "asan", "valgrind"])
@pytest.mark.parametrize("case", ["sound_new_mapping", "sound_other_page_unmapped",
                                  "sound_atomic_on_a_posted_buffer"])
def test_a_mark_ends_with_its_mapping_and_is_not_for_the_adapter(fabric, command, case):
    assert fabric.run(*command, case, options=["--strict"]).stderr == ""


@pytest.mark.unsanitized
def test_checkers_still_see_the_programs_own_bugs(fabric):
    race = fabric.run("setarch", "-R", "races_tsan", "thread_race", check=False)
    assert "data race" in race.stderr and "use_after_completion" in race.stderr
    leak = fabric.run("valgrind", "-q", "--leak-check=full", "mistakes", "leak")
    assert "in 3 blocks are definitely lost" in leak.stderr and "possibly" not in leak.stderr


@STOPPED_EARLY
def test_annotations_point_at_the_lines(fabric):
    def run(*options, **env):
        return fabric.run("races", "inline_after_fetch", options=["--strict", *options],
                          env=env).stderr

    github = r"^::error file=\S*/rig.h,line=\d+,title=softhca missing-fence \(posted here\)::QP"
    assert re.search(github, run("--annotate", "github"), re.M)
    assert re.search(github, run(GITHUB_ACTIONS="true"), re.M)
    assert "::" not in run("--annotate", "none", GITHUB_ACTIONS="true") + run()
    assert re.search(r"^\S*/rig.h:\d+: error: posted: QP .* \[missing-fence\]$",
                     run("--annotate", "compiler"), re.M)


def with_suppressions(fabric, text):
    (fabric.directory / "known").write_bytes(text.encode())
    return fabric.run("env", "-C", "/", "races", "inline_after_fetch", check=False,
                      options=["--strict-exit", "9", "--suppress", "known"])


@STOPPED_EARLY
@pytest.mark.parametrize("text, status", [
    ("missing-fence inline_after_fetch", 0), ("* races.c", 0), ("missing-fence races", 0),
    (f"missing-fence programs/races.c:{line_of('atomic')}", 0),
    ("\ufeffSofthca Suppressions 1\r\n\r\n# why\r\n  Missing-Fence:\tINLINE_* # this\r\n", 0),
    ("leak inline_after_fetch", 9), ("missing-fence races.c:1", 9), ("* aces.c", 9), ("", 9),
])
def test_suppressions(fabric, text, status):
    process = with_suppressions(fabric, text)
    assert (process.returncode, bool(process.stderr)) == (status, bool(status))


@pytest.mark.parametrize("text, words", [
    ("\nfence x", "line 2"), ("leak", "a function"),
    ("softhca suppressions 2\n", "expected 'softhca suppressions 1'"),
    ("softhca replay 1\n", "replay"), ("leak x\n" * 513, "at most 512"), ("#" * 2000000, "larger"),
], ids=range(6))
def test_bad_suppressions_are_refused(fabric, text, words):
    process = with_suppressions(fabric, text)
    assert process.returncode == 2 and words in process.stderr
