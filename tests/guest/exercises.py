"""What the tests have Linux guests do, on either link layer."""
import json
import re

from guests import SOCKETS

# At the level of a warning: what mlx4_en and SMC say on any card, and what a busy host causes.
CHATTER = re.compile(r"Port 1: (Using \d+ [RT]X rings|Initializing port)"
                     r"|smc: +(adding|removing|ib device|SMC-R lg)"
                     r"|hrtimer: interrupt took|clocksource|sched: RT throttling")
# The provider gets these wrong, or a real card does too; docs/conformance.md explains each.
KNOWN_FAULTS = {
    "mlx4": ["inline/too-long.*.sum-past-4g", "objects/pd-busy-with-ah", "srq/full"],
    "mlx5": ["inline/too-long", "objects/ah-needs-a-port", "srq/full", "windows/bad-bind",
             "windows/deallocated", "wr/failed-batch-sends-nothing.inline-sum-wraps",
             "xrc/open-qp-in-another-process", "xrc/last-handle-ends-the-qp", "threads/one-qp"]}


def kernel_warnings(guest):
    """Those since the last call."""
    lines = guest.run("dmesg -c --level warn,err,crit,alert,emerg").splitlines()
    return [line for line in lines if not CHATTER.search(line)]


def ping(guest, address, options=""):
    guest.run(f"ping -c 3 -i 0.2 -w 120 {options} {address}")


def transfer(receiver, sender, kind, size):
    receiving = receiver.start(f"{SOCKETS} receive {kind} {receiver.address} {size}")
    receiving.wait_for_output("listening")
    assert sender.run(f"{SOCKETS} send {kind} {receiver.address} {size}") == "verified\n"
    receiving.wait()


def transfer_by_smc_r(receiver, sender, size):
    def ip_bytes():
        return int(receiver.run("nstat -asz IpExtInOctets").split()[-2])

    before = ip_bytes()
    transfer(receiver, sender, "smc", size)
    assert 0 < ip_bytes() - before < 20000  # the handshake alone


def tell(guest, group, count):
    guest.run(f"{SOCKETS} tell {group} {guest.address} {count}")


def check_multicast(speaker, listener):
    member = listener.start(f"{SOCKETS} join 239.1.2.3 {listener.address} 50")
    member.wait_for_output("joined")
    member.wait_for(lambda: "heard" in member.output or tell(speaker, "239.1.2.3", 0))
    tell(speaker, "239.1.2.3", 50)
    member.wait()


def start_conform(guest, selection, settings=""):
    return guest.start(f"{settings} softhca-conform --json -t 60 {selection} 2>/dev/null")


def conform(selections, known_faults=()):
    """Each guest runs its selection of checks, and none may fail. Returns those that passed."""
    def start(guest, selection):
        left_out = (f"-x '{name}'" for name in [*KNOWN_FAULTS[guest.family], *known_faults])
        return start_conform(guest, " ".join([selection, *left_out]))

    jobs = [start(guest, selection) for guest, selection in selections.items()]
    checks = [check for job in jobs for check in json.loads(job.wait(False, 900))["checks"]]
    failures = [check for check in checks if check["result"] == "fail"]
    assert not failures, "\n".join(map(str, failures))
    return [check["name"] for check in checks if check["result"] == "pass"]
