"""Deaths and stops harm nobody else; strangers are kept out of a fabric."""
import fcntl
import os

import pytest

from processes import IS_ROOT

ROUNDS = int(os.environ.get("CRASH_ROUNDS", 50))


@pytest.mark.parametrize("mode", ["default", "ring", "zero-copy"])
def test_survivors_of_kills_and_stops_are_unharmed(make_fabric, mode):
    fabric = make_fabric(mode)
    fabric.run("crash_rounds", ROUNDS, timeout=200 + ROUNDS)
    counters = fabric.counters()
    assert bool(counters["direct_bytes"]) == (mode != "ring")
    assert bool(counters["zero_copy_bytes"]) or mode != "zero-copy"
    # Member numbers go round 64, and with them their sockets and records.
    assert len(list(fabric.path.glob("members/*"))) <= 64
    assert sum(file.lstat().st_blocks for file in fabric.path.iterdir()) * 512 < 2 << 20


@pytest.mark.parametrize("mode", ["default", "ring"])
def test_survivors_with_shards_are_unharmed(make_fabric, mode):
    fabric = make_fabric(mode)
    fabric.run("crash_rounds", ROUNDS, 3, timeout=200 + ROUNDS)
    assert fabric.counters()["moved_qps"]


def assert_refused(process, message):
    assert process.returncode == 1, process
    assert message in process.stderr


@pytest.mark.skipif(not IS_ROOT, reason="needs two users")
def test_another_users_fabric_is_refused(fabric):
    fabric.path.mkdir(mode=0o700)
    assert_refused(fabric.spawn("shortage", env=preloaded(fabric)).wait(False),
                   "must be a directory of user")
    assert not list(fabric.path.iterdir())


def test_a_fabric_that_others_could_enter_is_refused(fabric):
    fabric.run("shortage")
    fabric.path.chmod(0o750)
    assert_refused(fabric.spawn("shortage", env=preloaded(fabric)).wait(False),
                   "with mode 0700")


def test_another_layout_is_refused_while_it_runs(fabric):
    fabric.run("shortage")
    with open(fabric.path / "claims", "rb") as claims:
        # What a member of layout 1000 holds: see src/fabric/layout.h.
        fcntl.lockf(claims, fcntl.LOCK_SH, 1, 1000 << 16)
        assert_refused(fabric.run("shortage", check=False), "another version of softhca")
    fabric.run("shortage")


def preloaded(fabric):
    """Without `softhca run`, so that it is the library that refuses."""
    return {"LD_PRELOAD": f"{fabric.build.sanitizer or ''} {fabric.build.library}"}
