"""Threads move data in parallel, on shards of their own, and nothing else changes for a program."""
import json
import subprocess

import pytest


@pytest.mark.parametrize("mode", ["default", "ring"])
@pytest.mark.parametrize("case", [
    "one_thread", "own_queues", "thread_domains", "given_rc", "given_uc", "given_ud", "given_srqs",
    "moves_with_a_stopped_peer", "joined_by_cqs", "joined_by_an_srq", "a_window", "xrc",
    "multicast", "deregistration", "one_channel", "forks", "few_descriptors"])
def test_shards(make_fabric, mode, case):
    fabric = make_fabric(mode)
    fabric.run("shard_cases", case, timeout=120)
    counters = fabric.counters()
    for name in "retransmissions", "out_of_sequence", "wrong_source":
        assert counters[name] == 0, name


@pytest.fixture
def threads(fabric):
    process = fabric.start("shard_cases", "until_input_ends", stdin=subprocess.PIPE)
    process.wait_for_output("running")
    return process


@pytest.mark.parametrize("rule, failures", [("error=rem_op_err,nth=5", 1), ("qp-fatal", 3)])
def test_a_fault_rule_is_for_the_whole_process(fabric, threads, rule, failures):
    fabric.softhca("fault", rule)
    threads.wait_for(lambda: threads.stdout.count("failed") >= failures)
    packets = fabric.counters()["port_xmit_packets"]
    if failures == 1:
        threads.wait_for(lambda: fabric.counters()["port_xmit_packets"] > packets + 100)
    assert threads.stdout.count("failed") == failures


def test_a_process_shows_once(fabric, threads):
    processes = json.loads(fabric.softhca("ps", "--json").stdout)["processes"]
    assert [len(process["qps"]) for process in processes] == [3]
    top = fabric.softhca("top", "--count", 1, "--interval", "0.05")
    assert top.stdout.count("shard_cases") == 1
