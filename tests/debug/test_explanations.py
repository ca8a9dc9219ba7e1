"""Each mistake of tests/programs/mistakes.c gets a line that names its cause."""
import re

import pytest

EXPLANATIONS = {
    "wrong_gid": r"retries exceeded: .*dgid \S+ is not an address of its device",
    "wrong_qpn": r"retries exceeded: there is no QP 0x42 in this fabric",
    "peer_has_wrong_qpn": r"its dest_qp_num is 0x42, not this QP",
    "wrong_psn": r"its rq_psn is 0, and our sq_psn 0x500",
    "stale_psn": r"its rq_psn is 0x500, and our sq_psn 0",
    "no_grh": r"on RoCE an address needs is_global and a GID.*--link-layer infiniband",
    "peer_not_ready": r"it is still in INIT: bring it to RTR",
    "peer_in_error": r"in pid \d+: it is in ERR",
    "peer_dead": r"retries exceeded: QP \w+ was in pid \d+, which has ended",
    "unequal_mtu": r"packets of 1024 bytes met a path MTU of 512",
    "no_receive": r"RNR retries exceeded: .*no receive was posted",
    "no_receive_for_ever": r"has had no receive posted for \d+ retries",
    "small_receive": r"SEND with wr_id 0x7 .* in pid .*at least 200 bytes met a receive of 100",
    "no_room_for_grh": r"64 bytes and its 40 of GRH met a receive of 64: .*40 bytes",
    "wrong_qkey": r"a datagram had Q_Key 0x2222, and the QP has 0x1111",
    "all_unsignaled": r"all 8 send slots hold unsignaled requests",
    "cq_overrun": r"a CQ of 2 entries overran",
    "region_right": r"remote access error: .* registered without REMOTE_WRITE access",
    "local_region_right": r"local protection error: .* registered without LOCAL_WRITE access",
    "qp_right": r"qp_access_flags lack REMOTE_READ",
    "bad_rkey": r"remote access error: .* key \w+ names no region",
    "bad_lkey": r"local protection error: key \w+ names no region",
    "remote_range": r"WRITE with wr_id 0x7 .* in pid \d+: 4096 bytes end 96 bytes past region",
    "local_range": r"64 bytes start 16 bytes before region",
    "wrong_pd": r"belongs to another PD",
    "deregistered": r"receive with wr_id 0x9 .* was deregistered while work still used it",
    "unaligned_atomic": r"is not aligned to 8 bytes",
    "read_depth": r"max_dest_rd_atomic, which is 0: .*max_rd_atomic",
    "unacknowledged_cq_event": r"a destroy waits .* call ibv_ack_cq_events",
    "unacknowledged_async_event": r"a destroy waits .* call ibv_ack_async_event",
}


@pytest.mark.parametrize("mistake", EXPLANATIONS)
def test_a_mistake_is_explained(fabric, mistake):
    process = fabric.start("mistakes", mistake)
    process.wait_for(lambda: re.search(EXPLANATIONS[mistake], process.stderr))
    assert process.stderr.count("\n") <= 3


@pytest.mark.parametrize("mistake, words", [
    ("limit_exceeded", "refused: a QP's queues hold up to 16384 requests, not 1000000"),
    ("missing_attribute", "INIT to RTR needs IBV_QP_AV"),
])
def test_a_refusal_is_explained_on_request(fabric, mistake, words):
    """Libraries find limits by trying, so a refusal alone is no error."""
    assert fabric.run("mistakes", mistake).stderr == ""
    assert words in fabric.run("mistakes", mistake, options=["--log", "calls"]).stderr


def test_a_correct_program_prints_nothing(each_fabric):
    process = each_fabric.run("mistakes", "none")
    assert (process.stdout, process.stderr) == ("success\n" * 3, "")


def test_quiet_is_quiet(fabric):
    assert fabric.run("mistakes", "bad_rkey", options=["--log", "quiet"]).stderr == ""


def test_calls_and_events_are_named(fabric):
    log = fabric.run("mistakes", "none", options=["--log", "calls"]).stderr
    for verb in ("open_device alloc_pd create_comp_channel create_cq create_qp modify_qp reg_mr "
                 "destroy_qp destroy_cq destroy_comp_channel dereg_mr dealloc_pd").split():
        assert f"softhca: ibv_{verb}" in log
    assert " sent " not in log
    log = fabric.run("mistakes", "bad_rkey", options=["--log", "packets"]).stderr
    assert "event: local access violation" in log and " sent RC WRITE" in log


@pytest.mark.parametrize("mistake", [
    "wrong_qpn", "peer_has_wrong_qpn", "wrong_psn", "peer_not_ready", "peer_in_error", "bad_rkey",
    "no_receive"])
def test_a_mistake_is_explained_over_udp_too(cluster, mistake):
    process = cluster.a.start("mistakes", mistake, options=["--link", "udp"])
    process.wait_for(lambda: re.search(EXPLANATIONS[mistake], process.stderr))
