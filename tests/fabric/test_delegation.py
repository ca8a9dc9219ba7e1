"""Small WRITEs and READs go through the ring while that is quicker, and no program can tell."""
import os
import platform

import pytest

pytestmark = pytest.mark.skipif(
    platform.machine() != "x86_64" or len(os.sched_getaffinity(0)) < 2
    or tuple(map(int, platform.libc_ver()[1].split("."))) < (2, 35),
    reason="delegation needs x86-64, glibc's restartable sequences and a second CPU")


@pytest.mark.parametrize("case", ["writes_to_a_poller", "writes_to_a_sleeper", "a_mix_to_a_poller",
                                  "a_mix_to_a_sleeper", "nobody_polls", "the_qp_ends_first",
                                  "a_long_stop"])
@pytest.mark.xdist_group("two_cpus")
def test_a_stopped_target_serves_each_request_once(make_fabric, case):
    fabric = make_fabric("default")
    fabric.run("delegation_cases", case, timeout=120)
    counters = fabric.counters()
    for name in "retransmissions", "out_of_sequence", "duplicate_request":
        assert counters[name] == 0, name


def test_without_restartable_sequences_all_are_copied(make_fabric):
    fabric = make_fabric("default")
    fabric.pair(["env", "GLIBC_TUNABLES=glibc.pthread.rseq=0", "ib_write_bw", "-F", "-s", 8,
                 "-n", 20000, "-p", "{port}"])
    assert fabric.counters()["direct_bytes"] > 8 * 19000
