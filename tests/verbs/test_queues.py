"""CQs, QPs and SRQs, where softhca promises more than the conformance suite asks."""
import pytest


@pytest.mark.parametrize("case", [
    pytest.param("large-queues-are-untouched", marks=pytest.mark.unsanitized),
    "close-with-live-qp",
    "inherited-objects",
    "ignored-overrun",
    "purge-frees-srq-slots",
    "purging-is-linear",
    "purging-keeps-order-and-room",
    "overrun-fails-idle-qps",
    "overwritten-handles",
    "poll-looks-again-after-yielding",
])
def test_queue_case(fabric, case):
    fabric.run("queue_cases", case)


def test_key_changes_follow_waiting_packets(each_fabric):
    each_fabric.run("queue_cases", "key-changes-follow-waiting-packets")


def test_refusals_are_explained(fabric):
    log = fabric.run("queue_cases", "mistakes", options=["--log", "calls"]).stderr
    assert "a send was posted in RESET" in log
    assert "RESET to INIT needs IBV_QP_ACCESS_FLAGS" in log
    assert "RESET to RTS is not a legal transition" in log
    assert "RTS to RTS does not allow IBV_QP_QKEY" in log


def test_a_failed_qp_logs_one_line(fabric):
    [line] = fabric.run("queue_cases", "mistakes").stderr.splitlines()
    assert "local protection error" in line and "names no region" in line
