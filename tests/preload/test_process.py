"""The adapter is a guest: whatever a program does to its own process, it does not hang or die."""
import tempfile

import pytest

from processes import IS_ROOT


@pytest.mark.parametrize("mode", ["default", "zero-copy"])
@pytest.mark.parametrize("case", [
    "fork_handlers_call_verbs", "fork_handlers_wait_for_verbs", "cancelled", "log_reader_is_gone",
    "cannot_populate", "closes_with_a_cq", "bare_close"])
def test_the_program_goes_on(make_fabric, mode, case):
    make_fabric(mode).run("process_cases", case)


@pytest.mark.parametrize("option", ["--strict", "--pcap=all.pcap", "--log=packets"])
def test_no_option_adds_a_cancellation_point(fabric, option):
    fabric.run("process_cases", "cancelled", options=[option])


@pytest.mark.parametrize("case", ["main_leaves", "main_leaves_first"])
def test_a_process_ends_with_its_own_last_thread(fabric, case):
    assert fabric.run("process_cases", case).stdout == "goodbye\n"


@pytest.mark.unsanitized
@pytest.mark.parametrize("mode", ["default", "zero-copy"])
@pytest.mark.parametrize("case", ["locked_before", "locked_after", "events_without_memory"])
def test_within_limits_on_memory(make_fabric, mode, case):
    make_fabric(mode).run("process_cases", case)


@pytest.mark.skipif(not IS_ROOT, reason="needs root")
@pytest.mark.unsanitized
@pytest.mark.parametrize("case", [
    "changes_user", "changes_user_and_root", "real_time_from_the_start", "real_time_later",
    "locked_before", "locked_after"])
def test_as_root(fabric, case):
    fabric.run("process_cases", case, as_user=False)


def test_a_file_on_disk_cannot_be_pinned_for_writing(fabric):
    with tempfile.TemporaryFile(dir="/var/tmp") as file:
        fabric.run("process_cases", "registers_files", stdin=file)
