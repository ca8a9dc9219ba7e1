"""Fabrics that different users share."""
import os

import pytest

from processes import IS_ROOT

pytestmark = pytest.mark.skipif(not IS_ROOT, reason="needs root")

OWNER, CLIENT, STRANGER, TEAM = 60001, 60002, 60003, 60010


def as_user(user, *groups):
    return {"as_user": False, "user": user, "group": user, "extra_groups": groups, "umask": 0o077}


def open_fabric(fabric, owner, mode):
    fabric.directory.chmod(0o777)  # for the sanitizers' reports
    fabric.path.mkdir()
    os.chown(fabric.path, owner, TEAM)
    fabric.path.chmod(mode)


@pytest.mark.parametrize("mode, owner, rights", [
    ("default", OWNER, 0o770), ("infiniband", OWNER, 0o2770), ("zero-copy", 0, 0o777)])
def test_two_users_move_checked_data(make_fabric, mode, owner, rights):
    fabric = make_fabric(mode)
    open_fabric(fabric, owner, rights)
    groups = [TEAM] if owner else []
    first, second = as_user(OWNER, *groups), as_user(CLIENT, *groups)
    rping = ["rping", "-a", "127.0.0.1", "-p", 7000, "-V", "-C", 20, "-S", 60000]
    server = fabric.start(*rping, "-s", options=["--log", "calls"], **first)
    server.wait_for_output("LISTEN: ok")
    assert "mismatch" not in fabric.run(*rping, "-c", **second).stderr
    server.wait()

    counter = "/sys/class/infiniband/softhca0/ports/1/counters/port_xmit_data"
    for user in first, second:
        assert int(fabric.run("cat", counter, **user).stdout) * 4 >= 2 * 20 * 60000
    fabric.spawn("sh", "-c", f"rm -r {fabric.path}/*", **second).wait()


@pytest.mark.parametrize("owner, rights, user", [
    (OWNER, 0o770, STRANGER), (OWNER, 0o770, 0), (OWNER, 0o700, CLIENT), (OWNER, 0o777, CLIENT),
    (0, 0o1777, CLIENT), (OWNER, 0o775, OWNER), (OWNER, 0o777, OWNER)])
def test_any_other_directory_is_refused(fabric, owner, rights, user):
    open_fabric(fabric, owner, rights)
    refused = fabric.softhca("ps", check=False, **as_user(user))
    assert refused.returncode == 1 and "to be shared" in refused.stderr
    assert os.listdir(fabric.path) == []


def test_a_new_fabric_is_private_whatever_the_umask(fabric):
    fabric.run("fork_client", umask=0)
    assert fabric.path.stat().st_mode & 0o777 == 0o700
