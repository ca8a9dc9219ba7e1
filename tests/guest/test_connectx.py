"""Debian's stock drivers on `softhca pci`. For each model, two cabled guests serve most tests."""
import contextlib
import json
import re

import pytest

from exercises import (check_multicast, conform, ping, start_conform, tell, transfer,
                       transfer_by_smc_r)
from fabrics import Fabric
from guests import (CM_LISTENS, DEVICE, MODELS, PORT, TCP_LISTENS, Guest, cabled_pair, rping,
                    tcp_pair, wait_all)
from machines import Cluster
from network import Unavailable

MIB = 1 << 20


def bring_up(guests, options=""):
    wait_all(guest.start_drivers(options) for guest in guests)


def reload_drivers(guests, options=""):
    wait_all(guest.stop_drivers() for guest in guests)
    bring_up(guests, options)


@pytest.fixture(scope="module", params=MODELS)
def booted(build, request):
    with contextlib.closing(Fabric(build)) as fabric:
        guests = cabled_pair(fabric, request.param)
        wait_all(guest.start("dmesg -C") for guest in guests)
        bring_up(guests)
        yield guests


def test_the_drivers_load_unload_and_load_again(pair):
    a, b = pair
    assert [guest.run("nproc") for guest in pair] == ["1\n", "2\n"]
    reload_drivers(pair)
    ping(a, b.address)


def test_lspci_knows_the_card(pair):
    text = pair[0].run("lspci -vvnn -d 15b3:")
    assert pair[0].model in text.lower() and "MSI-X: Enable+ Count=64" in text


def test_ping_with_ipv6_fragments_and_jumbo_frames(pair):
    a, b = pair
    ping(a, b.address, "-s 20000")
    ping(a, re.search(r"fe80::[\w:]+", b.run("ip -6 address show eth0"))[0] + "%eth0")
    try:
        wait_all(guest.start("ip link set eth0 mtu 9000") for guest in pair)
        ping(b, a.address, "-M do -s 8972")
    finally:
        wait_all(guest.start("ip link set eth0 mtu 1500") for guest in pair)
    ping(a, b.address)


def statistics(guest):
    rows = re.findall(r"(\w+): (\d+)", guest.run("ethtool -S eth0"))
    return {name: int(value) for name, value in rows}


def test_tcp_with_checksums_and_segmentation(pair):
    a, b = pair
    transfer(a, b, "tcp", 4 * MIB)
    segmented, checked = {"mlx4": ("tso_packets", "rx_csum_good"),
                          "mlx5": ("tx_tso_packets", "rx_csum_complete")}[a.family]
    assert statistics(b)[segmented] and statistics(a)[checked]
    # Now the kernel judges the checksums that the other card made.
    a.run("ethtool -K eth0 rx off")
    transfer(a, b, "tcp", 4 * MIB + 1)
    a.run("ethtool -K eth0 rx on")
    assert re.search(r"TcpInCsumErrors +0 ", a.run("nstat -asz TcpInCsumErrors"))


def test_rss_spreads_flows_over_the_rings(pair):
    a, b = pair
    ping(a, b.address)
    before = statistics(b)
    a.run(f"for port in {{2000..2063}}; do echo >/dev/udp/{b.address}/$port; done")
    ping(a, b.address)
    after = statistics(b)
    assert all(after[ring] > before[ring] + 3 for ring in ("rx0_packets", "rx1_packets"))


def test_udp_multicast_reaches_only_members(pair):
    a, b = pair
    check_multicast(a, b)
    before = statistics(b)["rx_packets"]
    tell(a, "239.1.2.4", 200)
    ping(a, b.address)
    assert statistics(b)["rx_packets"] - before < 100


@pytest.mark.parametrize("program, version, ipv4", [
    ("ibv_rc_pingpong -c", 2, True), ("ibv_rc_pingpong -e", 1, False),
    ("ibv_uc_pingpong", 2, False), ("ibv_ud_pingpong -s 1000", 2, True),
    ("ibv_ud_pingpong -s 1000 -e", 1, True), ("ibv_srq_pingpong -q 4", 2, True)])
def test_pingpong(pair, program, version, ipv4):
    a, b = pair
    for output in tcp_pair(a, b, f"{program} -n 200 -g {a.gid_index(version, ipv4)}"):
        assert "200 iters" in output and "invalid data" not in output


def test_rping(pair):
    assert rping(*pair, count=20).count("ping data") == 20


def test_ping_and_rping_on_a_vlan(pair):
    a, b = pair
    try:
        wait_all(guest.start(f"""
            ip link add link eth0 name tagged up type vlan id 100
            ip address add 198.51.100.{number}/24 dev tagged
            until grep -qs c633:640{number} {PORT}/gids/*; do
                sleep 0.1
            done""") for number, guest in enumerate(pair, 1))
        ping(b, "198.51.100.1")
        assert rping(a, b, 5, "198.51.100.1").count("ping data") == 5
    finally:
        wait_all(guest.start("ip link delete tagged") for guest in pair)


def test_mckey(pair):
    a, b = pair
    command = "stdbuf -oL mckey -m 239.5.6.7 -C 20 -S 500"
    receiver = a.start(f"{command} -b {a.address}")
    receiver.wait_for_output("receiving data")
    b.run(f"{command} -b {b.address} -s")
    assert "data transfers complete" in receiver.wait()


@pytest.mark.parametrize("program", [
    "ib_send_lat -s 200 -I 200", "ib_write_bw -s 800 -I 800", "ib_read_bw -s 16384",
    "ib_atomic_bw"])
def test_perftest(pair, program):
    _, output = tcp_pair(*pair, f"{program} -F -n 300 -x {pair[0].gid_index(2)}")
    assert re.search(r"^ \d+ +300 ", output, re.M)
    if inline := re.search(r"-I (\d+)", program):
        assert f"Max inline data : {inline[1]}[B]" in output


@pytest.mark.thorough
def test_smc_r_does_not_fall_back_to_tcp(smc, pair):
    transfer_by_smc_r(*pair, 4 * MIB)


def test_nvme_over_rdma(noisy_pair):
    """The kernel warns of a controller's going, so the log need not be empty."""
    a, b = noisy_pair
    a.run(f"""
        modprobe -a nvmet_rdma configfs
        mount -t configfs configfs /sys/kernel/config
        truncate -s 8M /tmp/disk
        cd /sys/kernel/config/nvmet
        mkdir subsystems/disk subsystems/disk/namespaces/1 ports/1
        echo 1 >subsystems/disk/attr_allow_any_host
        echo -n /tmp/disk >subsystems/disk/namespaces/1/device_path
        echo 1 >subsystems/disk/namespaces/1/buffered_io
        echo 1 >subsystems/disk/namespaces/1/enable
        cd ports/1
        echo rdma >addr_trtype; echo ipv4 >addr_adrfam
        echo {a.address} >addr_traddr; echo 4420 >addr_trsvcid
        ln -s ../../subsystems/disk subsystems""")
    written, read = b.run(f"""
        modprobe nvme_rdma
        echo transport=rdma,traddr={a.address},trsvcid=4420,nqn=disk,keep_alive_tmo=600 \\
            >/dev/nvme-fabrics
        until [[ -b /dev/nvme0n1 ]]; do sleep 0.1; done
        head -c 8M /dev/urandom >data
        md5sum <data
        dd if=data of=/dev/nvme0n1 bs=4k count=16 oflag=direct status=none
        dd if=data of=/dev/nvme0n1 bs=64k skip=1 seek=1 oflag=direct status=none
        dd if=/dev/nvme0n1 bs=1M iflag=direct status=none | md5sum
        echo 1 >/sys/class/nvme/nvme0/delete_controller""").splitlines()
    stored = a.run("md5sum </tmp/disk; rm /sys/kernel/config/nvmet/ports/1/subsystems/disk")
    assert written == read == stored.strip()


@pytest.mark.thorough
def test_conformance_through_the_provider(noisy_pair):
    groups = "data protection state-machine flush".split()
    halves = [" ".join(half + name for name in groups) for half in ("", "-x ")]
    assert len(conform(dict(zip(noisy_pair, halves)))) >= 600


@pytest.mark.only("connectx-5")
def test_threads_share_a_full_receive_queue(pair):
    """libmlx5's scatter to the CQE has a race here, which docs/conformance.md explains."""
    report = start_conform(pair[0], "threads/one-qp", "MLX5_SCATTER_TO_CQE=0").wait()
    assert [check["result"] for check in json.loads(report)["checks"]] == ["pass"]


@pytest.mark.only("connectx-5")
def test_the_function_is_reset_while_the_driver_is_away(pair):
    wait_all(guest.start(f"""
        function=$(realpath {DEVICE}/device)
        echo ${{function##*/}} >$function/driver/unbind
        echo 1 >$function/reset
        echo ${{function##*/}} >/sys/bus/pci/drivers/mlx5_core/bind""") for guest in pair)
    bring_up(pair)
    assert rping(*pair, count=5).count("ping data") == 5


@pytest.mark.thorough
@pytest.mark.only("connectx-5")
def test_the_health_poll_recovers_from_a_reset_of_the_function(noisy_pair):
    wait_all(guest.start(f"""
        echo 1 >{DEVICE}/device/reset
        until [[ $(dmesg) == *"health recovery succeeded"* ]]; do sleep 0.1; done
        ip address flush eth0""") for guest in noisy_pair)
    bring_up(noisy_pair)
    assert rping(*noisy_pair, count=5).count("ping data") == 5


@pytest.mark.only("connectx-5")
def test_the_clock_keeps_time(pair):
    """Each reading of the card's clock lies between two of the guest's."""
    least, passed, most = map(float, pair[0].run("""python3 -S -c 'if 1:
        import os, time
        clock = ~os.open("/dev/ptp0", os.O_RDONLY) << 3 | 3
        first = time.monotonic(), time.clock_gettime(clock), time.monotonic()
        time.sleep(0.5)
        last = time.monotonic(), time.clock_gettime(clock), time.monotonic()
        print(last[0] - first[2], last[1] - first[1], last[2] - first[0])'""").split())
    assert least * 0.99 < passed < most * 1.01


@pytest.mark.thorough
@pytest.mark.only("connectx-5")
def test_the_firmware_borrows_pages_for_many_qps_and_gives_them_back(pair):
    a, b = pair
    pages = "$(cat /sys/kernel/debug/mlx5/*/pages/fw_pages_total)"
    before = int(b.run(f"mount -t debugfs debugfs /sys/kernel/debug; echo {pages}"))
    command = f"ibv_srq_pingpong -q 250 -r 300 -n 300 -g {a.gid_index(2)}"
    server = b.serve(command, TCP_LISTENS)
    b.run(f"until (({pages} >= {before} + 24)); do sleep 0.1; done")
    a.run(f"{command} {b.address}")
    server.wait()
    b.run(f"until (({pages} <= {before} + 8)); do sleep 0.1; done")


@pytest.mark.thorough
@pytest.mark.only("connectx-3")
@pytest.mark.parametrize("mode", ["MSI", "IO-APIC"])
def test_big_reads_lose_no_interrupt(pair, mode):
    b = pair[1]
    if mode == "IO-APIC":
        reload_drivers([b], "msi_x=0")

    def interrupts():
        rows = [row.split() for row in b.run("grep mlx4 /proc/interrupts").splitlines()]
        assert all(mode in row[3] for row in rows)
        return {row[0].rstrip(":"): int(row[1]) + int(row[2]) for row in rows}

    before = sum(interrupts().values())
    assert b.run("read_with_events 200") == "200 READs\n"
    after = interrupts()
    assert sum(after.values()) - before >= 200
    for number in after:
        assert "unhandled 0\n" in b.run(f"cat /proc/irq/{number}/spurious")


@pytest.mark.thorough
def test_the_card_outlives_a_reboot_and_a_killed_qemu(booted):
    a, b = booted
    a.reboot()
    b.qemu.close()
    b.power_on()
    bring_up(booted)
    assert rping(a, b, count=5).count("ping data") == 5


@pytest.mark.thorough
@pytest.mark.parametrize("model", MODELS)
def test_rping_with_a_host_program_over_a_tap(build, model):
    with contextlib.ExitStack() as stack:
        try:
            cluster = stack.enter_context(contextlib.closing(Cluster(build)))
        except Unavailable as error:
            pytest.skip(str(error))
        host, switch = cluster.a, cluster.switch
        host.host.configure(f"ip link set {host.host.interface} mtu 1500")
        cluster.show_single_packets()
        switch.configure("ip tuntap add card mode tap; ip link set card master switch up")
        fabric = stack.enter_context(contextlib.closing(Fabric(build)))
        guest = Guest(fabric, "c", "192.0.2.100", 1, ["--tap", "card"], switch.enter, model)
        bring_up([guest])
        ping(guest, host.ipv4)

        options = "-C 20 -S 20000 -V -v".split()
        server = host.start_listener("rping", "-s", "-a", host.ipv4, *options)
        assert guest.run(f"rping -c -a {host.ipv4} {' '.join(options)}").count("ping data") == 20
        server.wait()

        server = guest.serve(f"rping -s -a {guest.address} {' '.join(options)}", CM_LISTENS)
        client = host.run("rping", "-c", "-a", guest.address, *options)
        assert client.stdout.count("ping data") == 20
        server.wait()
        assert guest.card.stderr == ""
