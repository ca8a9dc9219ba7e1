"""A profile advertises a card's limits and enforces exactly those; the limit on locked memory."""
import re
import socket
from pathlib import Path

import pytest

CARDS = {
    "connectx-3": dict(max_qp_wr=16351, max_sge=32, max_cq=65408, max_srq_sge=31,
                       uc="ok", atomic="ok", on_demand="EOPNOTSUPP", long_inline="ENOMEM"),
    "connectx-5": dict(max_qp_wr=32768, max_sge=30, max_qp_init_rd_atom=16,
                       uc="ok", atomic="ok", on_demand="ok", long_inline="ENOMEM"),
    "e810": dict(max_qp_wr=8127, max_sge=6, inline=101, max_cq=8189, max_cqe=1048574,
                 max_qp_rd_atom=8, max_srq_wr=0, max_mcast_qp_attach=8,
                 uc="EOPNOTSUPP", atomic="EINVAL", on_demand="EOPNOTSUPP"),
    None: dict(uc="ok", atomic="ok", on_demand="ok", third_region="ok",
               largest_region="ok", larger_region="EINVAL"),
}

NEWER_FEATURES = {"batches", "atomic_write", "posted_atomic_write", "srq_resizing", "timestamps",
                  "clock", "wall_clock", "path_bits", "ignored_overrun", "thread_domain",
                  "parent_domain"}
OFFERED = {
    "connectx-3": {"timestamps", "clock", "path_bits"},
    "connectx-5": NEWER_FEATURES - {"atomic_write", "posted_atomic_write", "srq_resizing"},
    "e810": {"ignored_overrun"},
    None: NEWER_FEATURES,
}


def try_limits(fabric, *command, options):
    process = fabric.run(*command, "limits", options=options)
    return dict(line.split() for line in process.stdout.splitlines()), process.stderr


def advertised_limits(fabric, options):
    listing = fabric.run("ibv_devinfo", "-v", options=options).stdout
    # The first max_sge is the device's; tag matching has another.
    return dict(reversed(re.findall(r"(max_\w+):\s+(\d+)", listing))), listing


@pytest.mark.parametrize("card", CARDS)
def test_a_profile_enforces_what_it_advertises(fabric, card):
    options = ["--profile", card] if card else []
    enforced, _ = try_limits(fabric, options=options)
    advertised, listing = advertised_limits(fabric, options)
    assert {name: enforced[name] for name in CARDS[card]} == \
        {name: str(value) for name, value in CARDS[card].items()}
    for name in enforced:
        if name.startswith("max_"):
            assert enforced[name] == advertised.get(name, "0"), name
    assert ("ATOMIC_NONE" in listing) == (enforced["atomic"] != "ok")
    assert {name for name in NEWER_FEATURES if enforced[name] == "ok"} == OFFERED[card]
    assert enforced["empty_region"] == ("EINVAL" if card == "e810" else "ok")
    assert enforced["empty_region_at_a_page"] == "EINVAL"
    assert enforced["advice_on_plain_region"] == \
        ("EINVAL" if enforced["on_demand"] == "ok" else "EOPNOTSUPP")
    assert ("SRQ_RESIZE" in listing) == (enforced["srq_resizing"] == "ok")
    assert ("timestamp_mask not supported" in listing) == (enforced["timestamps"] != "ok")


def test_strict_mode_does_not_make_a_region_on_demand(fabric):
    assert try_limits(fabric, options=["--strict"])[0]["advice_on_plain_region"] == "EINVAL"


def test_a_controlled_qkey_needs_the_right_to_raw_sockets(fabric):
    results, _ = try_limits(fabric, options=[])
    assert (results["highest_qkey"], results["controlled_qkey"]) == ("ok", "EPERM")
    # Whoever runs the tests has that right if Linux gives it a raw socket, in the first namespace.
    try:
        socket.socket(socket.AF_INET, socket.SOCK_RAW, socket.IPPROTO_ICMP).close()
        has_right = Path("/proc/self/uid_map").read_text().split() == ["0", "0", "4294967295"]
    except PermissionError:
        has_right = False
    report = fabric.run("limits", as_user=False, env={"SOFTHCA_FABRIC": f"{fabric.path}-caller"})
    assert ("controlled_qkey ok" in report.stdout) == has_right


def check_counts(fabric, options):
    lines = fabric.run("limits", "counts", options=options).stdout.splitlines()
    advertised, _ = advertised_limits(fabric, options)
    assert len(lines) >= 8
    assert lines == [f"{name} {advertised[name]}" for name, _ in map(str.split, lines)]


@pytest.mark.slow
@pytest.mark.parametrize("options", [[], ["--profile=e810"]], ids=["softhca", "e810"])
def test_all_counts_are_reached_at_once_and_one_more_is_refused(fabric, options):
    check_counts(fabric, options)


@pytest.mark.slow
def test_the_counts_hold_on_the_network(cluster):
    check_counts(cluster.a, ["--profile=e810"])


def test_connectx_3_finds_a_window_by_its_new_key(fabric):
    report = fabric.run("softhca", "conform", "--json", "windows/new-key-keeps-its-index",
                        options=["--profile=connectx-3"]).stdout
    assert "memory management operation error" in report


def test_will_it_start_on_that_card(fabric):
    fabric.pair(["ibv_rc_pingpong", "-g", 3, "-n", 10, "-p", "{port}"], options=["--profile=e810"])
    process = fabric.run("ibv_srq_pingpong", "-g", 3, check=False,
                         options=["--profile=e810", "--log=calls"])
    assert process.returncode == 1 and "E810 has no SRQs" in process.stderr


@pytest.mark.parametrize("command, limit", [([], "128K"),
                                            (["prlimit", "--memlock=131072"], "rlimit")])
def test_locked_memory_is_limited(fabric, command, limit):
    results, stderr = try_limits(fabric, *command, options=["--memlock", limit])
    assert (results["second_region"], results["third_region"]) == ("ok", "ENOMEM")
    assert results["after_deregistering"] == "ok"
    assert "cannot register 65536 bytes: 131072 are locked already" in stderr


@pytest.mark.parametrize("option", ["--profile=connectx-9", "--memlock=5X", "--memlock=-1",
                                    "--strict-exit=0", "--seed=x", "--time-scale=0"])
def test_a_bad_value_is_refused(fabric, option):
    process = fabric.run("true", options=[option], check=False)
    assert process.returncode == 2 and "expected" in process.stderr
