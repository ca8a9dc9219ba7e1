"""Raw packet QPs, beyond the conformance suite: softhca's own rules, a tap, and perftest."""
import re
import subprocess

import pytest

from processes import IS_ROOT, USER


@pytest.mark.parametrize("case", [
    "no_echo",
    "sizes",
    "closed_context_steers_nothing",
    "child_leaves_flows_alone",
    "work_queue_fails_with_its_cq",
])
def test_raw_case(fabric, case):
    fabric.run("raw_cases", case)


def test_a_tap_reaches_the_kernel(cluster):
    machine = cluster.a
    del machine.environment["SOFTHCA_NET"]
    machine.host.configure(f"""
        ip address flush dev roce0
        ip tuntap add tap0 mode tap user {USER if IS_ROOT else 0}
        ip link set tap0 address 02:00:00:00:00:01 up
        ip address add 192.0.2.1/24 dev tap0
        ip neighbour add 192.0.2.2 lladdr 02:00:00:00:00:02 dev tap0""")
    process = machine.run("raw_cases", "tap", options=["--tap", "tap0"])
    assert "cannot open the tap tap0: another process has it open" in process.stderr


def test_a_missing_tap_is_named(fabric):
    process = fabric.run("raw_cases", "sizes", options=["--tap", "nonesuch"], check=False)
    assert process.returncode == 1
    assert "cannot open the tap nonesuch: No such device" in process.stderr


def test_a_capture_has_each_frame_once(fabric):
    fabric.run("raw_cases", "child_leaves_flows_alone", options=["--pcap", "frames.pcap"])
    fields = subprocess.run(["tshark", "-r", fabric.directory / "frames.pcap", "-T", "fields",
                             "-e", "ip.src", "-e", "udp.dstport"],
                            capture_output=True, text=True, check=True).stdout
    assert fields.split() == ["192.0.2.2", "7000"]


def test_perftest(fabric):
    def command(side, own, other):
        return ["raw_ethernet_bw", side, "-B", f"02:00:00:00:00:0{own}",
                "-E", f"02:00:00:00:00:0{other}", "-n", "100", "-s", "1000"]

    def has_receives():
        return re.search(r'"receives_posted": *[1-9]\d\d', fabric.softhca("ps", "--json").stdout)

    server = fabric.start(*command("--server", 1, 2), options=["--log", "calls"])
    server.wait_for_output("ibv_create_flow")
    server.wait_for(has_receives)
    fabric.run(*command("--client", 2, 1))
    server.wait()
    assert fabric.counters()["received_bytes"] == 100 * 996  # perftest's sizes count the FCS
