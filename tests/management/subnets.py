"""An InfiniBand fabric with named nodes, under its own manager or under Debian's OpenSM."""
import re
import signal

from processes import wait_until

PORT = "/sys/class/infiniband/softhca0/ports/1"

# A tool's own limit is a second, which a loaded machine can exceed.
PATIENCE = ["-t", "20000"]


def fields(report):
    """The lines `Name:.....value` of a tool's report."""
    return dict(re.findall(r"^\s*(\w[\w ]*?):?\.{2,}(.*)$", report, re.M))


def excuse_others(fabric):
    """mawk, which some tools call, gives memcmp() too long a length. And AddressSanitizer checks
    the buffer of a write() afterwards, when OpenSM may have had its answer and freed that."""
    file = fabric.directory / "suppressions"
    file.write_text("interceptor_name:write\n")
    fabric.environment["ASAN_OPTIONS"] += f":strict_memcmp=0:suppressions={file}"


class Subnet:
    def __init__(self, fabric, manager, nodes="ab"):
        self.fabric, self.opensm = fabric, None
        self.log = fabric.directory / "opensm.log"
        fabric.environment.update(SOFTHCA_SM=manager, OSM_CACHE_DIR=str(fabric.directory),
                                  OSM_TMP_DIR=str(fabric.directory))
        if fabric.build.sanitizer:
            excuse_others(fabric)
        self.guids = {node: self.read(node, "../../node_guid") for node in nodes}

    def start(self, node, *command, options=(), **arguments):
        return self.fabric.start(*command, options=["--node", node, *options], **arguments)

    def run(self, node, *command, check=True, **arguments):
        return self.start(node, *command, **arguments).wait(check)

    def tool(self, node, name, *arguments, **run_arguments):
        """The output of one of infiniband-diags, which must have nothing to complain of."""
        process = self.run(node, name, *PATIENCE, *arguments, **run_arguments)
        assert not process.stderr, process
        return process.stdout

    def read(self, node, name):
        return self.run(node, "cat", f"{PORT}/{name}").stdout.strip()

    def lid(self, node):
        return int(self.read(node, "lid"), 16)

    def guid(self, node):
        return "0x" + self.guids[node].replace(":", "")

    def await_state(self, node, state="ACTIVE"):
        wait_until(lambda: self.read(node, "state").endswith(state), f"{node} to be {state}")

    def sweeps(self):
        return self.log.read_text().count("SUBNET UP") if self.log.exists() else 0

    def start_opensm(self, *arguments, node="manager", wait=True):
        """It never sweeps unasked, so whatever it learns later, it learns from a trap."""
        before = self.sweeps()
        self.opensm = self.start(node, "opensm", "-f", self.log, "-d2", "-s", "0", "-t", "5000",
                                 *arguments)
        if wait:
            self.opensm.wait_for(lambda: self.sweeps() > before)
        return self.opensm

    def write_partitions(self, text):
        """`{a}` stands for the GUID of node a."""
        file = self.fabric.directory / "partitions.conf"
        file.write_text(text.format(**{node: self.guid(node) for node in self.guids}))
        return file

    def reconfigure(self):
        before = self.sweeps()
        self.opensm.send_signal(signal.SIGHUP)
        self.opensm.wait_for(lambda: self.sweeps() > before)

    def errors(self):
        return [line for line in self.log.read_text().splitlines() if "ERR" in line]
