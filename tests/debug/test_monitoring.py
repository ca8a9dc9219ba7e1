"""Captures, as Wireshark reads them; ps and top; the counters in /sys."""
import collections
import json
import signal
import subprocess

import pytest

from processes import free_port, wait_until
from puppet import Puppet

NO_TIMEOUT = {"TIMEOUT": "0"}
PORT = "/sys/class/infiniband/softhca0/ports/1"
WRITE_PACKETS = {"6": 1, "7": 62, "8": 1}  # of 64 KiB, by opcode: first, middle and last


def decode(file, field, wanted="infiniband"):
    """Counts the values of a field."""
    command = ["tshark", "-n", "-r", file, "-Y", wanted, "-T", "fields", "-e", field]
    output = subprocess.run(command, capture_output=True, text=True, check=True, timeout=120)
    return collections.Counter(output.stdout.splitlines())


def opcodes(file):
    counts = decode(file, "infiniband.bth.opcode")
    assert counts.pop("17") > 0  # how many ACKs there are depends on timing
    return counts


@pytest.mark.xdist_group("port 4791 on loopback")
@pytest.mark.parametrize("options", [[], ["--net", "lo", "--link", "udp"]], ids=["local", "udp"])
def test_a_shared_capture_has_each_packet_once(fabric, options):
    puppet = Puppet(fabric, "--pcap", "all.pcap", *options, env=NO_TIMEOUT)
    assert puppet.do("write read atomic") == ["success"] * 3
    puppet.finish()
    reads = 4 if options else 1  # over a network, a READ is asked for in parts
    counts = opcodes(fabric.directory / "all.pcap")
    assert {code: counts[code] for code in WRITE_PACKETS} == WRITE_PACKETS
    assert counts["13"] + counts["14"] + counts["15"] == 64 and 1 <= counts["12"] <= reads
    assert counts["20"] == counts["18"] == 2


def test_a_capture_on_one_side_has_both_directions(fabric):
    port = free_port()
    command = ["ib_write_bw", "-p", port, "-s", 65536, "-m", 1024, "-n", 5, "-u", 20, "-x", 3]
    server = fabric.start(*command, options=["--pcap", "server.pcap"])
    server.wait_for_listener(port)
    fabric.run(*command, "127.0.0.1")
    server.wait()
    assert opcodes(fabric.directory / "server.pcap") == {"6": 5, "7": 310, "8": 5}


def test_a_capture_shows_the_connection_manager(fabric):
    fabric.pair(["rping", "-s", "-C", 1], ["rping", "-c", "-C", 1, "-a", "127.0.0.1"],
                options=["--pcap", "cm.pcap", "--log", "calls"],
                ready=lambda server: "listen: ok" in server.stderr.lower())
    attributes = decode(fabric.directory / "cm.pcap", "infiniband.mad.attributeid")
    assert {0x10, 0x13, 0x14} <= {int(value, 0) for value in attributes if value}  # REQ, REP, RTU


def test_a_later_run_starts_the_capture_afresh(fabric):
    for _ in range(2):
        puppet = Puppet(fabric, "--pcap", "again.pcap", env=NO_TIMEOUT)
        puppet.do("write")
        puppet.finish()
    assert opcodes(fabric.directory / "again.pcap") == WRITE_PACKETS


def test_a_capture_spares_other_files(fabric):
    fabric.run("sh", "-c", "echo precious > notes")
    for path, words in ("notes", "something other than a capture"), ("no/file", "No such file"):
        process = fabric.run("true", options=["--pcap", path], check=False)
        assert process.returncode == 2 and words in process.stderr
    assert (fabric.directory / "notes").read_text() == "precious\n"


def processes(fabric):
    listing = json.loads(fabric.softhca("ps", "--json").stdout)
    return {process["pid"]: process for process in listing["processes"]}


def test_ps_shows_a_stopped_process(fabric):
    assert processes(fabric) == {}
    puppet = Puppet(fabric)
    puppet.do("write receive receive post post post")
    wait_until(lambda: fabric.counters()["rnr_nak_retry_err"], "an RNR NAK")
    puppet.process.send_signal(signal.SIGSTOP)
    wait_until(lambda: processes(fabric)[puppet.pid]["stopped"], "the stop")

    everybody = processes(fabric)
    process = everybody[puppet.pid]
    (qp,), (cq,), (srq,), (region,) = (process[kind] for kind in ("qps", "cqs", "srqs", "regions"))
    assert set(everybody) == {puppet.pid, puppet.peer_pid} and process["command"] == "puppet"
    assert (qp["qpn"], qp["state"], qp["peer_qpn"]) == (puppet.qpn, "RTS", puppet.peer_qpn)
    assert (region["rkey"], region["length"], region["access"]) == (puppet.key, 65536, "lwra-")
    assert everybody[puppet.peer_pid]["qps"][0]["last_error"] == "no receive was posted"
    assert f"QP {puppet.qpn:#08x}  softhca0  RC RTS" in fabric.softhca("ps").stdout
    if not process["depths_known"]:
        pytest.skip("this kernel lets only a debugger read another process's memory")
    assert (qp["sends_outstanding"], qp["send_depth"]) == (3, 8) and qp["rnr_retries"] > 0
    assert (cq["entries"], cq["depth"], srq["entries"]) == (0, 16, 2)


def test_ps_shows_the_last_error(fabric):
    puppet = Puppet(fabric, "--fault", "drop")
    puppet.do("write")
    qp, = processes(fabric)[puppet.pid]["qps"]
    assert (qp["state"], qp["last_error"]) == ("ERR", "transport retries exceeded")


def test_top_shows_rates(fabric):
    puppet = Puppet(fabric)
    top = fabric.spawn("softhca", "top", "--interval", "0.05")
    top.wait_for_output(f"{puppet.peer_pid} puppet")

    def requests(pid):
        rows = [line.split() for line in top.stdout.splitlines()]
        return sum(float(row[2]) for row in rows if len(row) > 2 and row[0] == str(pid))

    assert requests(puppet.pid) == 0
    puppet.do("write " * 20)
    top.wait_for(lambda: requests(puppet.pid) > 0)
    assert requests(puppet.peer_pid) == 0
    assert fabric.softhca("top", "--count", 2, "--interval", "0.01").stdout.count("PID") == 2


def test_counters_in_sysfs(each_fabric):
    def read(*names):
        output = each_fabric.run("cat", *(f"{PORT}/{name}" for name in names)).stdout
        return list(map(int, output.split()))

    data = "counters/port_xmit_data", "counters/port_rcv_data"
    assert read(*data, "hw_counters/out_of_buffer") == [0, 0, 0]
    puppet = Puppet(each_fabric, env=NO_TIMEOUT)
    puppet.do("send write write read")
    assert read(*data) == [4 * 65536 // 4] * 2
    puppet.do("post")
    wait_until(lambda: read("hw_counters/out_of_buffer") != [0], "an RNR NAK")
