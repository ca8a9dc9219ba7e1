"""--strict shows the latent bugs of tests/programs/mistakes.c, and none in sound programs."""
import re

import pytest

from fabrics import ROOT

STRICT = ["--strict"]
FOR_CI = ["--strict", "--strict-exit", "9"]
SOURCE = (ROOT / "tests/programs/mistakes.c").read_text().splitlines()


def reported_lines(process, pattern):
    """The source lines that a finding names as its call sites."""
    match = re.search(f"strict: .*{pattern}.*\n((?:softhca:     .*\n)+)", process.stderr)
    assert match, process
    return "\n".join(SOURCE[int(line) - 1] for line in re.findall(r"mistakes\.c:(\d+)", match[1]))


@pytest.fixture
def strictly(fabric):
    return lambda mistake: fabric.run("mistakes", mistake, options=STRICT)


def test_a_reused_buffer_is_reported_where_it_was_posted(strictly):
    process = strictly("buffer_reused")
    assert "IBV_WR_SEND, 64" in reported_lines(process, "buffer of SEND with wr_id 0x7 changed")


@pytest.mark.parametrize("mistake", ["unmapped_source", "unmapped_target"])
def test_unmapped_memory_is_reported_and_stays_the_regions(strictly, mistake):
    process = strictly(mistake)
    assert process.stdout == "success\n"
    assert "open_" in reported_lines(process, "65536 bytes at .* was unmapped while registered")


@pytest.mark.parametrize("mistake, outcome, words", [
    ("trusts_failed_completion", "no receive", ""),
    ("lkey_as_rkey", "remote access error", "an lkey where the rkey belongs"),
    ("rkey_as_lkey", "local protection error", "an rkey where the lkey belongs"),
])
def test_what_passes_by_luck_fails(fabric, strictly, mistake, outcome, words):
    assert fabric.run("mistakes", mistake).stdout == "success\n"
    process = strictly(mistake)
    assert process.stdout == outcome + "\n" and words in process.stderr


def test_a_completion_slips_in_before_the_arming(strictly):
    assert strictly("no_poll_after_arming").stdout == "no event\n"


def test_leaks_are_listed_by_call_site(strictly):
    process = strictly("leak")
    assert "the leak" in reported_lines(process, "PDs? leaked")
    assert sum(map(int, re.findall(r"leak: (\d+) ", process.stderr))) == 3


def test_reports_can_decide_the_exit_status(fabric):
    assert fabric.run("mistakes", "leak", options=FOR_CI, check=False).returncode == 9
    assert fabric.run("mistakes", "none", options=FOR_CI).stderr == ""


PINGPONGS = [[f"ibv_{kind}_pingpong", "-g", 3, "-n", 50, "-c", *more] for kind, *more in
             [["rc"], ["rc", "-e"], ["rc", "-N"], ["uc"], ["ud", "-s", 512], ["srq"]]]
PERFTESTS = [[f"ib_{kind}", "-x", 3, "-F", "-n", 200, *more] for kind, *more in
             [["send_lat"], ["send_bw", "-b"], ["write_lat"], ["write_bw", "-b"], ["read_bw"],
              ["atomic_bw"], ["write_bw", "-q", 4], ["send_bw", "-e"]]]


@pytest.mark.parametrize("command", PINGPONGS + PERFTESTS, ids=str)
def test_sound_programs_get_no_report(fabric, command):
    for process in fabric.pair([*command, "-p", "{port}"], options=FOR_CI):
        assert "softhca:" not in process.stderr


def test_rping_gets_no_report(fabric):
    common = ["rping", "-C", 20, "-V", "-a", "127.0.0.1"]
    for process in fabric.pair([*common, "-s"], [*common, "-c"], options=[*FOR_CI, "--log=calls"],
                               ready=lambda server: "LISTEN: ok" in server.stderr):
        assert "strict:" not in process.stderr
