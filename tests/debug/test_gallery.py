"""Each program of examples/gallery is named with its cause, and is silent once mended."""
import json
import re

import pytest

from fabrics import ROOT
from processes import wait_until

GALLERY = ROOT / "examples/gallery"
ROWS = re.findall(r"^\| \[`(\w+)`\]\S* \|.*\| `(--strict|explore)`: `([\w-]+)` \|",
                  (GALLERY / "README.md").read_text(), re.M)
STRICT, EXPLORED = ([(name, cause) for name, its_tool, cause in ROWS if its_tool == tool]
                    for tool in ["--strict", "explore"])


def test_the_page_lists_every_program_with_its_report():
    programs = {file.stem: file.read_text() for file in GALLERY.glob("*.c") if file.stem != "pair"}
    assert sorted(programs) == sorted(name for name, _, _ in ROWS) and len(ROWS) >= 15
    assert all("After https://" in text for text in programs.values())


@pytest.mark.unsanitized  # the sanitizer stops a program at its faulty access
@pytest.mark.parametrize("name, kind", STRICT)
def test_strict_names_the_cause(fabric, request, name, kind):
    """On a busy machine the peer may be too late for a race. Then nothing must be reported, and
    the program runs again."""
    if name == "local_shortcut":
        request.getfixturevalue("watchpoints")
    for _ in range(10):
        process = fabric.start(name, options=["--strict"])
        wait_until(lambda: process.returncode is not None or f"({name}.c:" in process.stderr,
                   process)
        if process.stderr or process.returncode:
            break
    assert process.stderr.startswith(f"softhca: strict: {kind}: "), process
    assert f"({name}.c:" in process.stderr


@pytest.mark.parametrize("name", [name for name, _, _ in ROWS])
def test_strict_is_silent_once_it_is_mended(fabric, name):
    assert fabric.run(name, "mended", options=["--strict-exit", "9"]).stderr == ""


def explore(fabric, *arguments):
    process = fabric.softhca("explore", "--json", *arguments, check=False)
    return process.returncode, json.loads(process.stdout)


@pytest.mark.slow
@pytest.mark.parametrize("name, kind", EXPLORED)
def test_explore_names_the_cause_and_repeats_it(fabric, name, kind):
    status, report = explore(fabric, name)
    [departure] = report["failure"]["departures"]
    assert (status, departure["kind"]) == (1, kind) and f"{name}.c:" in departure["words"]
    for _ in range(10):
        replay = fabric.start(name, options=["--replay", report["replay"]])
        replay.wait_for(lambda: re.search(r"\.c:\d+: ", replay.stderr))  # a CHECK has failed
        replay.close()


@pytest.mark.slow
@pytest.mark.thorough
@pytest.mark.parametrize("name", [name for name, _ in EXPLORED])
def test_explore_is_silent_once_it_is_mended(fabric, name):
    status, report = explore(fabric, "--runs", "30", name, "mended")
    assert (status, report["result"], report["runs"]) == (0, "passed", 30)
