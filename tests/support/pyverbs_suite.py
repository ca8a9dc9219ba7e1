"""rdma-core's own Python suite, as Debian ships it."""
import gzip
import re
import subprocess
from pathlib import Path

SUITE = Path("usr/share/doc/rdma-core/tests")
VENDOR_FILES = re.compile("test_(mlx5|efa|cuda)")


def find_suite(scratch):
    """Slim container images install no documentation, and the suite is filed there."""
    if ("/" / SUITE / "run_tests.py").exists():
        return "/" / SUITE
    subprocess.run(["apt-get", "download", "python3-pyverbs"], cwd=scratch, check=True)
    subprocess.run(["dpkg", "-x", *scratch.glob("*.deb"), scratch], check=True)
    return scratch / SUITE


def unpack(suite, directory, is_wanted=lambda name: not VENDOR_FILES.search(name)):
    directory.mkdir()
    for file in suite.glob("*.py*"):
        if is_wanted(file.name):
            text = gzip.decompress(file.read_bytes()) if file.suffix == ".gz" else file.read_bytes()
            (directory / file.name.removesuffix(".gz")).write_bytes(text)


def tally(report):
    """Of a run with no failure, returns how many tests passed, and the reason for each skip."""
    total = int(re.search(r"^Ran (\d+) tests", report, re.MULTILINE)[1])
    skips = re.findall(r"skipped ['\"](.*)['\"]$", report, re.MULTILINE)
    assert f"OK (skipped={len(skips)})" in report, report
    return total - len(skips), skips
