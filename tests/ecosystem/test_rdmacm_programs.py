"""Unmodified programs that connect with librdmacm. The counters show that they used softhca."""
import signal
import socket

import pytest

from fabrics import RXM_LOOKS_SELDOM

LISTENING = "rdma_cm LISTEN: ok"
GROUP = "239.1.2.3"


def serve(fabric, *command, ready=LISTENING):
    server = fabric.start(*command, options=["--log", "calls"])
    server.wait_for_output(ready)
    return server


def run_both(fabric, server_command, client_command):
    server = serve(fabric, *server_command)
    client = fabric.run(*client_command, check=False)
    assert client.returncode == 0, f"{client}\n\nits server: {server}"
    return server.wait(), client


def assert_carried(fabric, cm_messages=3, **least):
    """A connection takes three messages: REQ, REP and RTU."""
    counters = fabric.counters()
    for name, count in dict(least, cm_received_messages=cm_messages).items():
        assert counters[name] >= count, counters


def need_address(address):
    try:
        socket.create_server((address, 0), family=socket.getaddrinfo(address, 0)[0][0]).close()
    except OSError:
        pytest.skip(f"this host lacks the address {address}")


def rping(fabric, listened, dialled, *options):
    common = ["rping", "-V", "-C", 20, "-S", 30000, *options]
    _, client = run_both(fabric, [*common, "-s", "-a", listened],
                         [*common, "-c", "-v", "-a", dialled])
    assert "rdma-ping-19:" in client.stdout and "mismatch" not in client.stderr
    assert_carried(fabric, sent_bytes=2 * 20 * 30000)


def test_rping(each_fabric):
    rping(each_fabric, "127.0.0.1", "127.0.0.1")


@pytest.mark.parametrize("listened, dialled", [
    ("0.0.0.0", "127.0.0.2"), ("::1", "::1"), ("::", "::1"), ("::", "127.0.0.1")])
def test_rping_addresses(fabric, listened, dialled):
    need_address(dialled)
    rping(fabric, listened, dialled)


def test_rping_with_its_own_qp(fabric):
    rping(fabric, "127.0.0.1", "127.0.0.1", "-q")


def test_connect_to_nobody_is_rejected(fabric):
    client = fabric.run("rping", "-c", "-a", "127.0.0.1", check=False)
    assert client.returncode != 0 and "RDMA_CM_EVENT_REJECTED, error 8" in client.stderr
    assert_carried(fabric, cm_messages=2)


def test_another_host_needs_net(fabric):
    client = fabric.run("rping", "-c", "-a", "203.0.113.77", check=False)
    assert client.returncode != 0 and "RDMA_CM_EVENT_ADDR_ERROR" in client.stderr
    assert client.stderr.count("--net") == 1
    assert fabric.counters()["cm_sent_messages"] == 0


def test_stopped_server_answers_when_continued(fabric):
    server = serve(fabric, "rdma_server")
    server.send_signal(signal.SIGSTOP)
    client = fabric.start("rdma_client")
    client.wait_for(lambda: fabric.counters()["cm_sent_messages"] >= 1)
    server.send_signal(signal.SIGCONT)
    assert "end 0" in client.wait().stdout and "end 0" in server.wait().stdout
    assert_carried(fabric, received_messages=2)


@pytest.mark.parametrize("options", [[], ["-m"], ["-P", "ib"], ["-t", 32, "-a", 18]], ids=str)
def test_ucmatose(fabric, options):
    command = ["ucmatose", "-c", 8, "-C", 20, *options]
    run_both(fabric, command, [*command, "-s", "127.0.0.1"])
    assert_carried(fabric, cm_messages=8 * 5, received_messages=2 * 8 * 20)


def test_burst_of_connects(fabric):
    """More than a ring holds."""
    command = ["cmtime", "-c", 1000]
    serve(fabric, *command)
    client = fabric.run(*command, "-s", "127.0.0.1")
    assert "error" not in client.stdout
    assert_carried(fabric, cm_messages=5 * 1000)


def test_udaddy(fabric):
    command = ["udaddy", "-c", 2, "-C", 10]
    run_both(fabric, command, [*command, "-s", "127.0.0.1"])
    assert_carried(fabric, cm_messages=2 * 2, received_messages=2 * 2 * 10)


@pytest.mark.parametrize("binding", [[], ["-b", "127.0.0.1"]], ids=["resolved", "bound"])
def test_mckey(fabric, binding):
    command = ["mckey", "-m", GROUP, "-C", 10, *binding]
    receivers = [serve(fabric, *command, ready="attached to") for _ in range(2)]
    fabric.run(*command, "-s")
    for receiver in receivers:
        assert "data transfers complete" in receiver.wait().stdout
    assert_carried(fabric, cm_messages=0, received_messages=2 * 10)
    counters = fabric.run("sh", "-c", "cd /sys/class/infiniband/softhca0/ports/1/counters && "
                          "cat multicast_rcv_packets multicast_xmit_packets unicast_*").stdout
    received, *others = map(int, counters.split())
    assert received >= 2 * 10 and others == [10, 0, 0]


def test_rdma_server_and_client(fabric):
    server, client = run_both(fabric, ["rdma_server"], ["rdma_client"])
    assert "end 0" in server.stdout and "end 0" in client.stdout
    assert_carried(fabric, received_messages=2)


@pytest.mark.parametrize("transport", ["r", "x"], ids=["rc", "xrc"])
def test_rdma_xserver_and_xclient(fabric, transport):
    run_both(fabric, ["rdma_xserver", "-c", transport], ["rdma_xclient", "-c", transport])
    assert_carried(fabric, received_messages=1)


@pytest.mark.parametrize("style", ["blocking", "nonblocking"])
def test_rstream(fabric, style):
    command = ["rstream", "-T", style, "-T", "verify", "-S", 100000, "-C", 10, "-I", 5]
    run_both(fabric, command, [*command, "-s", "127.0.0.1"])
    assert_carried(fabric, sent_bytes=2 * 100000 * 10 * 5)


@pytest.mark.parametrize("command", [
    "ib_send_bw", "ib_write_bw -q 4", "ib_read_bw", "ib_atomic_bw", "ib_send_lat", "ib_write_lat",
    "ib_send_bw -c UD -s 512"])
def test_perftest(fabric, command):
    command = [*command.split(), "-R", "-F", "-n", 200]
    _, client = run_both(fabric, command, [*command, "127.0.0.1"])
    assert "#iterations" in client.stdout
    assert_carried(fabric, sent_messages=200)


def test_qperf(fabric):
    tests = ["rc_bw", "rc_lat", "rc_rdma_read_bw", "rc_rdma_write_lat"]
    server = ["qperf", "-lp", "{port}"]
    _, client = fabric.pair(server, [*server, "127.0.0.1", "-cm1", "-t", 1, *tests, "quit"])
    assert all(f"{test}:" in client.stdout for test in tests) and not client.stderr
    assert_carried(fabric, cm_messages=3 * len(tests), sent_messages=len(tests))


# Its "send" has no flow control and no RNR retries, so it can fail on any adapter.
@pytest.mark.parametrize("verb", ["write", "read"])
def test_fio(fabric, verb):
    command = ["fio", "--name=rdma", "--ioengine=rdma", "--port=7000", "--bs=64k", "--size=8m",
               "--iodepth=4"]
    run_both(fabric, [*command, "--rw=read"],
             [*command, "--rw=write", "--hostname=127.0.0.1", f"--verb={verb}"])
    assert_carried(fabric, sent_bytes=8 << 20)


@pytest.mark.parametrize("endpoint", ["msg", "rdm", "dgram"])
def test_fi_pingpong(fabric, endpoint):
    command = ["fi_pingpong", "-p", "verbs", "-e", endpoint, "-c", "-I", 20]
    fabric.pair([*command, "-B", "{port}"], [*command, "-P", "{port}", "127.0.0.1"],
                env=RXM_LOOKS_SELDOM)
    assert_carried(fabric, cm_messages=0 if endpoint == "dgram" else 3, received_messages=2 * 20)


@pytest.mark.parametrize("case", [
    "interrupted", "restarted", "cancelled", "many_waiters", "edge_triggered", "forked",
    "closing_frees_ports", "number_reused", "late_bind", "late_listen", "bad_commands"])
def test_event_channel_descriptor(fabric, case):
    fabric.run("rdma_cm_descriptor", case)


@pytest.mark.parametrize("case", [
    "accept_what_is_offered", "ports_of_the_dead", "racing_binds",
    "acks_come_before_the_disconnect", "request_waits_out_congestion",
    "multicast_waits_out_congestion",
    pytest.param("events_without_memory", marks=pytest.mark.unsanitized),
    pytest.param("unanswered_disconnect", marks=pytest.mark.slow)])
def test_events(fabric, case):
    fabric.run("rdma_cm_cases", case)


@pytest.mark.unsanitized
@pytest.mark.parametrize("things, few, many", [
    ("listeners", 2000, 30000), ("binds", 2000, 30000), ("sharers", 2000, 30000),
    ("connections", 2000, 30000), ("groups", 512, 8192), ("address_handles", 2000, 30000)])
def test_the_cost_of_each_does_not_grow_with_their_number(fabric, things, few, many):
    def cost_of_each(count):
        case = fabric.run("rdma_cm_cases", f"many_{things}", env={"COUNT": str(count)})
        return float(case.stdout) / count

    assert any(cost_of_each(many) < 3 * cost_of_each(few) for _ in range(3))


def test_threads_may_make_the_first_calls_together(fabric):
    fabric.run("rdma_cm_first_calls")
