"""Emulated Debian guests whose network card is `softhca pci`."""
import functools
import json
import os
import re
import shutil
import subprocess
import tempfile
from pathlib import Path

from processes import GROUP, USER, Process

HERE = Path(__file__).resolve().parent
TIMEOUT = 300  # seconds; emulation on a busy machine is slow
DEVICE = "/sys/class/infiniband/mlx?_0"
PORT = f"{DEVICE}/ports/1"
MODELS = "connectx-3", "connectx-5"
SOCKETS = "/usr/bin/python3 -S /run/bin/sockets.py"
TCP_LISTENS = "grep -qs ':4853 [0:]* 0A' /proc/net/tcp{,6}"  # on port 18515
CM_LISTENS = "[[ $(rdma resource show cm_id) == *LISTEN* ]]"


@functools.cache
def cache(*processor):
    """The directory that holds QEMU and the kernels, which are fetched on first use."""
    return Path(subprocess.check_output([HERE / "prepare", *processor], text=True).strip())


def make_initrd(path, linux, busybox):
    with tempfile.TemporaryDirectory() as name:
        root = Path(name)
        shutil.copytree(cache() / f"linux-{linux}/boot-modules", root / "modules")
        (root / "bin").mkdir()
        shutil.copy(busybox, root / "bin")
        for file in "init", "agent", "sockets.py":
            shutil.copy(HERE / file, root)
        path.write_bytes(subprocess.check_output(
            "find . | cpio --quiet -o -H newc -R 0:0", shell=True, cwd=root))


def with_card(socket, console, memory):
    """What every QEMU command has, after the machine and its IOMMU."""
    card = {"driver": "vfio-user-pci", "socket": {"type": "unix", "path": str(socket)}}
    return ["-accel", "tcg", "-cpu", "max", "-nodefaults", "-display", "none",
            "-object", f"memory-backend-memfd,id=memory,size={memory},share=on",
            "-device", json.dumps(card), "-serial", f"file:{console}"]


def pc(parts):
    return [parts / "qemu/run", "-M", "q35,memory-backend=memory,graphics=off"]


class Job:
    """A bash script that runs in a guest, and stops at its first failure."""

    def __init__(self, guest, number, script):
        self.guest, self.number, self.script = guest, number, script
        self.file = guest.directory / f"{number}.out"
        self.file.with_suffix(".sh").write_text(script)
        guest.qemu.popen.stdin.write(f"{number}\n".encode())
        guest.qemu.popen.stdin.flush()

    @property
    def output(self):
        return self.file.read_text(errors="replace") if self.file.exists() else ""

    @property
    def status(self):
        end = re.search(rf"job {self.number} ended with (\d+)\.", self.guest.qemu.stdout)
        return end and int(end[1])

    def __repr__(self):
        return f"{self.script}\nstatus: {self.status}\n{self.output[-6000:]}\n{self.guest}"

    def wait_for(self, condition, timeout=TIMEOUT):
        try:
            self.guest.qemu.wait_for(lambda: condition() or self.status is not None, timeout)
        except AssertionError:
            raise AssertionError(f"no end in sight: {self}") from None
        assert condition(), repr(self)

    def wait_for_output(self, text):
        self.wait_for(lambda: text in self.output)

    def wait(self, check=True, timeout=TIMEOUT):
        """Returns the output."""
        self.wait_for(lambda: self.status is not None, timeout)
        assert not check or self.status == 0, repr(self)
        return self.output


class Guest:
    """A card, run by the fabric's ordinary user, and a machine that is booting on it."""

    def __init__(self, fabric, name, address, cpus=1, card_options=(), card_launcher=(),
                 model="connectx-3", linux="6.1", iommu=False):
        self.fabric, self.address, self.cpus = fabric, address, cpus
        self.model, self.linux, self.iommu = model, linux, iommu
        self.family = "mlx5" if model == "connectx-5" else "mlx4"
        self.modules = ["mlx5_core", "mlx5_ib"] if self.family == "mlx5" else [
            "mlx4_core", "mlx4_en", "mlx4_ib"]
        self.directory = fabric.directory / name
        self.directory.mkdir()
        os.chown(self.directory, USER, GROUP)
        self.console = self.directory / "console"
        self.socket = fabric.directory / f"{name}.socket"
        self.jobs = 0
        self.card = fabric.spawn(*card_launcher, "softhca", "pci", "--socket", self.socket,
                                 "--model", model, *card_options,
                                 **({"as_user": False} if card_launcher else {}))
        make_initrd(self.directory / "initrd", linux, self.root() / "bin/busybox")
        self.card.wait_for(self.socket.exists)
        self.power_on()

    def parts(self):
        """Where QEMU finds itself and the kernel."""
        return cache()

    def root(self):
        return Path("/")

    def machine(self):
        """The start of QEMU's command, and the kernel's options for that machine."""
        iommu = ["-device", "intel-iommu,caching-mode=on"] if self.iommu else []
        return ([*pc(self.parts()), *iommu, "-device", "virtio-serial-pci,ioeventfd=off"],
                "console=ttyS0" + " intel_iommu=on iommu.strict=1" * self.iommu)

    def start_qemu(self, command):
        qemu = Process(command, stdin=subprocess.PIPE)
        self.fabric.processes.append(qemu)
        return qemu

    def power_on(self):
        kernel = self.parts() / f"linux-{self.linux}"
        machine, options = self.machine()
        shares = {"host": f"{self.root()},readonly=on,multidevs=remap", "jobs": self.directory,
                  "kernel": f"{kernel},readonly=on",
                  "programs": f"{self.fabric.build.directory},readonly=on"}
        command = [
            *machine, *with_card(self.socket, self.console, "768M"), "-smp", self.cpus,
            "-kernel", kernel / "vmlinux", "-initrd", self.directory / "initrd",
            # The checks that are turned off here fail whenever the host is busy.
            "-append", f"{options} loglevel=5 mitigations=off cryptomgr.notests no_timer_check "
                       "tsc=reliable nosoftlockup rcupdate.rcu_cpu_stall_suppress=1",
            "-chardev", "stdio,id=agent,signal=off", "-device", "virtserialport,nr=1,chardev=agent"]
        for tag, path in shares.items():
            command += ["-virtfs", f"local,mount_tag={tag},security_model=none,path={path}"]
        self.qemu = self.start_qemu(command)
        self.boots = 1

    def __repr__(self):
        console = self.console.read_text(errors="replace") if self.console.exists() else ""
        return (f"card: {self.card.stderr[-3000:]}\nconsole: {console[-3000:]}\n"
                f"QEMU: {self.qemu.stderr[-1000:]}")

    def complaints(self, start):
        """The card's, from that place in its log."""
        return self.card.stderr[start:].splitlines()

    def start(self, script):
        self.qemu.wait_for(lambda: self.qemu.stdout.count("booted") >= self.boots, TIMEOUT)
        self.jobs += 1
        return Job(self, self.jobs, script)

    def run(self, script, check=True):
        return self.start(script).wait(check)

    def serve(self, command, listening):
        """Starts a server, and returns its job once the test `listening` holds."""
        job = self.start(f"""
            {command} &
            until {listening}; do kill -0 $!; sleep 0.1; done
            echo "now serving"
            wait $!""")
        job.wait_for_output("now serving")
        return job

    def reboot(self):
        """Resets the machine without a word to the driver."""
        self.start("echo b >/proc/sysrq-trigger")
        self.boots += 1

    def start_drivers(self, core_options="", roce_version=2):
        """The job ends when the link is up and the address has its GIDs."""
        return self.start(f"""
            modprobe {self.family}_core {core_options}
            modprobe -a {" ".join(self.modules)} ib_uverbs rdma_ucm
            test -e {DEVICE}
            ip address add {self.address}/24 dev eth0
            ip link set eth0 up
            until [[ $(ip link show eth0) == *"state UP"* ]]; do sleep 0.1; done
            until grep -qs v{roce_version} {PORT}/gid_attrs/types/{2 * roce_version - 1}; do
                sleep 0.1
            done""")

    def stop_drivers(self):
        return self.start(f"rmmod {' '.join(reversed(self.modules))}")

    def gid_index(self, version, ipv4=True):
        entries = self.run(f"""
            cd {PORT}
            for i in 0 1 2 3; do echo $(<gids/$i) $(<gid_attrs/types/$i); done""").splitlines()
        return next(i for i, entry in enumerate(entries)
                    if entry.endswith(f"v{version}") and entry.startswith("0000") == ipv4)


class FabricGuest(Guest):
    """Its card is on a machine's fabric, and QEMU too is run by that machine's ordinary user."""

    def __init__(self, machine, name, address, card_options=(), **choices):
        super().__init__(machine, name, address,
                         card_options=["--fabric", machine.path, *card_options], **choices)

    def parts(self):
        """That user may be unable to reach the cache, so it is mounted in the machine."""
        place = self.directory / "parts"
        if not place.exists():
            place.mkdir()
            self.fabric.host.configure(f"mount --bind -o ro '{cache()}' '{place}'")
        return place

    def start_qemu(self, command):
        return self.fabric.spawn(*command, stdin=subprocess.PIPE, env={"LD_PRELOAD": ""})


class InfinibandGuest(Guest):
    """A node of an InfiniBand fabric, with IPoIB."""

    def __init__(self, fabric, name, address, card_options=(), **choices):
        super().__init__(fabric, name, address,
                         card_options=["--fabric", fabric.path, "--node", name, *card_options],
                         **choices)

    def start_drivers(self):
        """The job ends without waiting for a manager."""
        return self.start(f"""
            modprobe -a {self.family}_ib ib_uverbs ib_umad rdma_ucm ib_ipoib
            ip address add {self.address}/24 dev ib0
            ip link set ib0 up""")

    def await_link(self):
        self.run('until [[ $(ip link show ib0) == *"state UP"* ]]; do sleep 0.1; done')

    def lid(self):
        return int(self.run(f"cat {PORT}/lid"), 0)


class BigEndianGuest(Guest):
    """An s390x machine, which always has an IOMMU, with Debian's programs for it."""

    def __init__(self, *arguments, **choices):
        super().__init__(*arguments, linux="s390x", **choices)

    def root(self):
        return cache("s390x") / "root-s390x"

    def machine(self):
        return [cache() / "qemu-s390x/run", "-M", "s390-ccw-virtio,memory-backend=memory",
                "-device", "virtio-serial-ccw"], ""

    def complaints(self, start):
        """QEMU garbles the stores with which Linux tests BlueFlame; see docs/connectx-5.md."""
        return [line for line in super().complaints(start)
                if not re.search("doorbell ignored: UAR .* has no QP or SQ|more errors", line)]


def kernels_for(model):
    """Those of a pair of guests."""
    return "6.1", "6.12" if model == "connectx-5" else "6.1"


def cabled_pair(fabric, model):
    """Two guests, with one CPU and with two, whose cards are plugged into each other."""
    cable = ["--cable", fabric.directory / "cable"]
    return [Guest(fabric, name, f"192.0.2.{number}", number, cable, model=model, linux=linux)
            for number, name, linux in zip((1, 2), "ab", kernels_for(model))]


def wait_all(jobs):
    return [job.wait() for job in list(jobs)]


def tcp_pair(server, client, command):
    """For programs that meet over TCP, as perftest and the ping-pongs do. Returns both outputs."""
    serving = server.serve(command, TCP_LISTENS)
    output = client.run(f"{command} {server.address}")
    return serving.wait(), output


def rping(server, client, count=20, address=None):
    options = f"-a {address or server.address} -C {count} -S 4000 -V"
    serving = server.serve(f"rping -s {options}", CM_LISTENS)
    output = client.run(f"rping -c -v {options}")
    serving.wait()
    return output
