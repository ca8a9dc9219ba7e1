"""Follows docs/tutorial.md: makes its edits, runs its commands and compares what they print."""
import re
import shutil

import pytest

from fabrics import ROOT
from processes import wait_until

pytestmark = pytest.mark.unsanitized  # the sanitizer's library would be preloaded into cc too

HEX = r"0x[0-9a-f]{3,}"
# What differs from one run to the next. A count of 0 does not.
VARYING = re.compile(
    rf"{HEX}|(?<=pid )\d+|(?<=RNR )[1-9]\d*|\d+(?= retries,)|(?<= at )\S+(?=  sends)")


def steps():
    """Yields ("edit", old text, new text) and ("run", command, output), in the page's order."""
    page = (ROOT / "docs/tutorial.md").read_text()
    for language, block in re.findall(r"^```(diff|console)\n(.*?)^```$", page, re.M | re.S):
        if language == "diff":
            lines = block.splitlines(keepends=True)
            yield "edit", *("".join(line[1:] for line in lines if line[0] != skipped)
                            for skipped in "+-")
        else:
            for entry in re.split(r"^\$ ", block, flags=re.M)[1:]:
                yield "run", *entry.split("\n", 1)


def steady(output):
    """What the page promises. The line about a write needs hardware watchpoints, which not every
    machine gives. A race is always found, but timing decides who wins it."""
    if "strict: buffer-in-use" in output:
        output = re.sub(r"^[12](?= of 2 )|^softhca: +used again at .*\n", "", output, flags=re.M)
    return [line for line in VARYING.sub("...", output).splitlines() if "written at" not in line]


class Reader:
    """Somebody with a shell, in a copy of the tutorial's directory."""

    def __init__(self, fabric):
        self.fabric = fabric
        self.background = None
        self.numbers = {}  # for each number on the page, the one that was really printed
        for file in (ROOT / "examples/tutorial").iterdir():
            shutil.copy(file, fabric.directory)

    def start(self, command):
        command = re.sub(HEX, lambda number: self.numbers[number[0]], command)
        return self.fabric.spawn("sh", "-c", f"exec 2>&1; {command}")

    def output_of(self, command):
        return self.start(command).wait(check=False).stdout

    def edit(self, old, new):
        source = self.fabric.directory / "messages.c"
        assert source.read_text().count(old) == 1, old
        source.write_text(source.read_text().replace(old, new))

    def run(self, command, shown):
        if command.endswith(" &"):
            self.background = self.start(command.removesuffix(" &"))
            wait_until(lambda: self.background.stdout.endswith("\n"), self.background)
            assert steady(self.background.stdout) == steady(shown)
        elif command == "kill $!":
            assert self.background.returncode is None, "the page says that it hangs"
            self.background.close()
        elif command == "softhca ps":  # which lists objects in the order of their random numbers
            assert sorted(steady(self.output_of(command))) == sorted(steady(shown))
        else:
            output = self.output_of(command)
            assert steady(output) == steady(shown), command
            self.numbers.update(zip(re.findall(HEX, shown), re.findall(HEX, output)))

    def follow(self, chosen):
        for action, *arguments in chosen:
            getattr(self, action)(*arguments)


def test_the_tutorial_prints_what_its_page_shows(fabric):
    *before, last = steps()
    assert last[1] == "./check.sh" and last[2].endswith("All checks passed.\n")
    Reader(fabric).follow([*before, last])


@pytest.mark.parametrize("statement", ["*message = (", "check(!ibv_post_send("])
def test_the_race_is_found_wherever_the_program_loses_its_cpu(fabric, statement):
    """The program pauses just before it overwrites the first message, or just after."""
    race = next(step for step in steps() if step[0] == "run" and "buffer-in-use" in step[2])
    reader = Reader(fabric)
    reader.follow([next(step for step in steps() if step[0] == "edit"),
                   ("edit", statement, f"if (number) usleep(300000); {statement}"),
                   ("run", "cc -g -include unistd.h messages.c -o messages -libverbs", ""), race])


@pytest.mark.parametrize("bug, status, last_check", [
    (0, 1, "It has no latent bugs:"),
    (1, 1, "It has no latent bugs:"),
    (2, 124, "It has no latent bugs:"),
    (3, 1, "It notices a dead link:"),
])
def test_the_tutorials_script_fails_while_any_bug_is_left(fabric, bug, status, last_check):
    edits = [step for step in steps() if step[0] == "edit"]
    del edits[bug]
    reader = Reader(fabric)
    reader.follow([*edits, ("run", "cc messages.c -o messages -libverbs", "")])
    script = fabric.directory / "check.sh"
    script.write_text(script.read_text().replace("timeout 60", "timeout 5"))
    run = reader.start("./check.sh").wait(check=False)
    checks = re.findall(r"^It .*:$", run.stdout, re.M)
    assert (run.returncode, checks[-1]) == (status, last_check), run
