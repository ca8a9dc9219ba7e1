"""The completions, in real shells on a terminal."""
import re
import shutil

import pytest

from fabrics import ROOT

SHELLS = {
    "bash": (["bash", "--norc", "-i"],
             ". /usr/share/bash-completion/bash_completion; . completions/softhca"),
    "zsh": (["zsh", "-f", "-i"],
            "bindkey -e; fpath=($PWD/completions $fpath); autoload compinit; compinit -Du"),
}

# What is typed before the tab key, and what that makes of the last word.
CASES = [
    ("softhca doc", "doctor"),
    ("softhca run --zero-c", "--zero-copy"),
    ("softhca enable --forc", "--force"),
    ("softhca counters --js", "--json"),
    ("softhca run --link-layer inf", "infiniband"),
    ("softhca run --strict --link=ri", "--link=ring"),
    ("softhca run --pcap uniq", "unique.pcap"),
    ("softhca run --devices 2 --mlx5 ibv_devin", "ibv_devinfo"),
    ("softhca run --link=ring cat uniq", "unique.pcap"),
    ("softhca sysfs here ibv_devin", "ibv_devinfo"),
    ("softhca ps --zero-c", "--zero-c"),
]


@pytest.mark.unsanitized
@pytest.mark.parametrize("name", SHELLS)
def test_the_tab_key(fabric, name):
    command, set_up = SHELLS[name]
    shutil.copytree(ROOT / "src/cli/completions", fabric.directory / "completions")
    (fabric.directory / "unique.pcap").touch()
    lines = [set_up, *(f"{typed}\t\x01echo done: " for typed, _ in CASES), "exit"]
    (fabric.directory / "keys").write_text("".join(f"{line}\n" for line in lines))
    on_terminal = "import pty, sys; pty.spawn(sys.argv[1:])"
    with open(fabric.directory / "keys") as keys:
        shell = fabric.spawn("python3", "-c", on_terminal, *command, stdin=keys,
                             env={"TERM": "dumb", "COLUMNS": "200"}).wait()
    completed = re.findall(r"^\r*done: .* (\S+)\r$", shell.stdout, re.MULTILINE)
    assert completed == [word for _, word in CASES], shell.stdout
