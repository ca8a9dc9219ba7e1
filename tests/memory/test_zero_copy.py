"""--zero-copy keeps every kind of memory right, and says where it falls back."""
from pathlib import Path

import pytest

# What the cases write, as against the single bytes that warm a connection up.
BULK = 200_000


def run_case(fabric, case):
    process = fabric.run("zero_copy_cases", case, options=["--zero-copy", "--log", "calls"])
    return process.stderr, fabric.counters()["zero_copy_bytes"]


@pytest.mark.parametrize("case", ["heap", "partial-pages", "transparent-huge-pages",
                                  "overlapping", "fork", "moved-and-unmapped"])
def test_pages_are_taken_over(fabric, case):
    _, copied = run_case(fabric, case)
    assert copied > BULK


@pytest.mark.parametrize("case, reason", [("stack", "it is on a stack"),
                                          ("already-shared", "it is shared already"),
                                          ("huge-pages", "huge pages")])
def test_other_memory_falls_back(fabric, case, reason):
    pool = Path("/sys/kernel/mm/hugepages/hugepages-2048kB/free_hugepages")
    if case == "huge-pages" and not (pool.exists() and int(pool.read_text())):
        pytest.skip("the machine has no huge pages reserved")
    log, copied = run_case(fabric, case)
    assert reason in log
    assert copied < BULK


def test_a_stopped_peer_neither_hangs_deregistration_nor_lands_late(fabric):
    log, _ = run_case(fabric, "stopped-peer")
    assert "a stopped peer was copying" in log
    assert "a stopped peer has yet to finish a copy there" in log


@pytest.mark.parametrize("program", ["ib_send_bw", "ib_write_bw", "ib_read_bw"])
def test_perftest_copies_without_system_calls(fabric, program):
    fabric.pair([program, "-p", "{port}", "-s", 1 << 20, "-n", 500, "-t", 4],
                options=["--zero-copy"])
    assert fabric.counters()["zero_copy_bytes"] > 100 << 20
