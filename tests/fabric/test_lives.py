"""Nothing of one life of a QP reaches the next, and what was executed is not reported as lost."""
import pytest

MODES = ["default", "ring", "zero-copy"]


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("case", [
    "old_request", "old_datagram", "old_answer", "old_key", "owed_at_destroy",
    "owed_at_reset_and_death", "owed_at_error", "owed_at_exit", "flushed_after_delivery",
    "blocked_qps"])
def test_with_packets_in_the_ring(make_fabric, mode, case):
    make_fabric(mode).run("life_cases", case)


@pytest.mark.parametrize("case", [
    "outlives_the_handle", "outlives_the_process", "passes_on_twice", "ends_with_the_last_holder",
    "events_reach_every_handle", "opened_while_stopped", "waited_for_without_the_lock"])
def test_an_xrc_receive_qp(each_fabric, case):
    each_fabric.run("xrc_cases", case)


@pytest.mark.parametrize("case", [
    "small_job", pytest.param("large_job", marks=[pytest.mark.slow, pytest.mark.thorough])])
def test_all_ranks_meet_within_the_limit_on_descriptors(fabric, case):
    assert fabric.run("life_cases", case, timeout=400).stderr == ""
