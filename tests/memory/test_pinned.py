"""Registered memory stays the region's, whatever the program does with its addresses."""
import subprocess

import pytest

# Each way to give memory up, and the call that the one line in the log names.
MAPPING_CASES = {
    "unmapped": "munmap", "partly_unmapped": "munmap", "mapped_over": "mmap", "remapped": "mremap",
    "remapped_over": "mremap", "shrunk": "mremap", "dropped": "madvise", "removed": "madvise",
    "detached": "shmdt", "mapping_fails": None, "dropped_but_shared": None, "protected": None,
    "deregistered": None, "unmapped_in_turn": "munmap", "unmapped_with_a_hole": "munmap",
    "unmapped_in_a_bare_child": None,
}
HEAP_CASES = {
    "freed": "free", "reallocated": "realloc", "trimmed": "free", "trimmed_later": "free",
    "trimmed_on_request": "malloc_trim", "break_lowered": "sbrk", "kept_by_the_heap": None,
    "trimmed_in_a_thread": "free", "arena_emptied": "free", "freed_beside": "free",
    "freed_beside_in_a_thread": "free",
}
MODES = ["default", "ring", "seccomp", "zero-copy"]


def expect_line(process, call):
    lines = process.stderr.splitlines()
    assert [f"is used after {call} took" in line for line in lines] == ([True] if call else [])


def installed(library):
    listing = subprocess.check_output(["/sbin/ldconfig", "-p"], text=True)
    assert library in listing, f"{library} is not installed"
    return library


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("case", MAPPING_CASES)
def test_after_a_change_of_mappings(make_fabric, mode, case):
    expect_line(make_fabric(mode).run("pinned_cases", case), MAPPING_CASES[case])


@pytest.mark.unsanitized
@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("case", HEAP_CASES)
def test_after_the_heap_has_taken_a_block_back(make_fabric, mode, case):
    expect_line(make_fabric(mode).run("pinned_cases", case), HEAP_CASES[case])


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("case", ["overlapping_regions_and_a_window", "under_fire", "churning"])
def test_with_much_else_going_on(make_fabric, mode, case):
    make_fabric(mode).run("pinned_cases", case)


@pytest.mark.parametrize("case", ["partly_unmapped", "protected", "under_fire"])
def test_over_udp(cluster, case):
    cluster.a.run("pinned_cases", case, options=["--link=udp"])
    assert cluster.a.received_from_network()


@pytest.mark.unsanitized
@pytest.mark.parametrize("case", ["freed", "churning", "unmapped"])
def test_with_jemalloc(fabric, case):
    # It purges at once here, where it would otherwise keep the pages for some seconds.
    fabric.run("pinned_cases", case, env={"LD_PRELOAD": installed("libjemalloc.so.2"),
                                          "MALLOC_CONF": "dirty_decay_ms:0,muzzy_decay_ms:0"})


@pytest.mark.unsanitized
@pytest.mark.parametrize("case", ["freed", "churning", "unmapped", "mapped_over"])
def test_with_tcmalloc(fabric, case):
    fabric.run("pinned_cases", case, env={"LD_PRELOAD": installed("libtcmalloc_minimal.so.4"),
                                          "TCMALLOC_AGGRESSIVE_DECOMMIT": "1"})


@pytest.mark.parametrize("case", ["freed", "churning", "unmapped", "protected"])
def test_with_address_sanitizer(fabric, case):
    fabric.run("pinned_cases_asan", case,
               env={"ASAN_OPTIONS": "detect_leaks=0:quarantine_size_mb=1"})


@pytest.mark.unsanitized
@pytest.mark.parametrize("case", ["freed", "unmapped", "mapped_over", "protected"])
def test_with_thread_sanitizer(fabric, case):
    # Its runtime cannot place its shadow memory where a kernel randomises addresses widely.
    fabric.run("setarch", "-R", "pinned_cases_tsan", case)
