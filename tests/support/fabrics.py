"""The build under test, and private fabrics to run programs in."""
import json
import os
import shutil
import subprocess
import tempfile
from pathlib import Path

from processes import AS_USER, GROUP, TIMEOUT, USER, Process, free_port

ROOT = Path(__file__).resolve().parents[2]
BUILD = ROOT / os.environ.get("BUILD", "build")
KNOWN_FINDINGS = ROOT / "tests/data/outside_programs.suppressions"

# The ways that data can travel between two processes. All must give the same results.
MODES = ["default", "ring", "seccomp"]

# libfabric's rxm loses a completion that comes between its last poll and its look at the connection
# manager, if the peer has left by then. This makes it look once a second.
RXM_LOOKS_SELDOM = {"FI_OFI_RXM_CM_PROGRESS_INTERVAL": "1000000"}


def make_user_directory():
    """Under /tmp, since the test user may be unable to reach any other place."""
    directory = Path(tempfile.mkdtemp(prefix="softhca-test-", dir="/tmp"))
    directory.chmod(0o755)
    os.chown(directory, USER, GROUP)
    return directory


class Build:
    """A copy of the command, its library and the test programs, which the test user can read."""

    def __init__(self, directory):
        self.directory = directory
        self.softhca = directory / "softhca"
        self.library = directory / "libsofthca.so"
        for file in [*BUILD.glob("*softhca*"), *BUILD.glob("tests/programs/*")]:
            if file.is_file():
                Path(shutil.copy(file, directory)).chmod(0o755)
        assert self.softhca.exists(), f"nothing is built in {BUILD}: run make, or set BUILD"
        needed = subprocess.check_output(["ldd", self.softhca], text=True).split()
        self.sanitizer = next((word for word in needed if "/libasan" in word), None)


class Fabric:
    """Runs programs under softhca, as an ordinary user, apart from every other test.

    They start in `directory`, and find softhca and tests/programs on their PATH.
    """

    def __init__(self, build, mode="default"):
        self.build, self.mode = build, mode
        self.directory = make_user_directory()
        self.path = self.directory / "fabric"
        self.processes = []
        self.environment = {
            "PATH": f"{build.directory}:/usr/bin:/bin:/usr/sbin:/sbin",
            "HOME": str(self.directory),
            "LC_ALL": "C",
            "SOFTHCA_FABRIC": str(self.path),
        }
        if mode == "ring":
            self.environment["SOFTHCA_LINK"] = "ring"
        if mode == "infiniband":
            self.environment["SOFTHCA_LINK_LAYER"] = "infiniband"
        if mode == "zero-copy" or os.environ.get("SOFTHCA_ZERO_COPY") == "1":
            self.environment["SOFTHCA_ZERO_COPY"] = "1"
        if mode == "strict" or os.environ.get("SOFTHCA_STRICT") == "1":
            self.environment["SOFTHCA_FINDINGS"] = str(self.directory / "races.json")
            self.environment["SOFTHCA_SUPPRESS"] = str(shutil.copy(KNOWN_FINDINGS, self.directory))
        if build.sanitizer:
            # Other people's programs leak. Reports go to files, so that none is overlooked.
            report = f"log_path={self.directory}/sanitizer"
            self.environment.update(
                LD_PRELOAD=build.sanitizer,
                ASAN_OPTIONS=f"detect_leaks=0:allocator_may_return_null=1:{report}",
                UBSAN_OPTIONS=f"halt_on_error=1:print_stacktrace=1:{report}")

    def spawn(self, *command, env=None, as_user=True, **popen_arguments):
        """Starts a command as it is, without `softhca run`. `env` adds variables."""
        popen_arguments.setdefault("cwd", self.directory)
        process = Process(command, env={**self.environment, **(env or {})},
                          **(AS_USER if as_user else {}), **popen_arguments)
        self.processes.append(process)
        return process

    def start(self, *command, options=(), **spawn_arguments):
        """Starts `softhca run OPTIONS -- COMMAND`."""
        launcher = ["refuse_direct_copy"] if self.mode == "seccomp" else []
        return self.spawn(*launcher, "softhca", "run", *options, "--", *command, **spawn_arguments)

    def run(self, *command, check=True, timeout=TIMEOUT, **start_arguments):
        """Like start(), but waits for the end."""
        return self.start(*command, **start_arguments).wait(check, timeout)

    def softhca(self, *arguments, check=True, **spawn_arguments):
        return self.spawn("softhca", *arguments, **spawn_arguments).wait(check)

    def pair(self, server, client=None, ready=None, timeout=TIMEOUT, nodes=(None, None),
             env=None, **start_arguments):
        """Runs a server and then a client to success, and returns both processes.

        "{port}" in an argument becomes a free TCP port. The client is by default the server's
        command and 127.0.0.1. It starts once that port is listened on, or `ready(server)` holds.
        Each may be on a node.
        """
        port = free_port()

        def start(command, node):
            words = [str(word).replace("{port}", str(port)) for word in command]
            on_node = {"SOFTHCA_NODE": node} if node else {}
            return self.start(*words, env={**(env or {}), **on_node}, **start_arguments)

        first = start(server, nodes[0])
        if ready:
            first.wait_for(lambda: ready(first))
        else:
            first.wait_for_listener(port)
        second = start(client or [*server, "127.0.0.1"], nodes[1])
        try:
            second.wait(False, timeout)
        except AssertionError as error:
            raise AssertionError(f"{error}\n\nits server: {first}") from None
        assert second.has_succeeded, f"{second}\n\nits server: {first}"
        return first.wait(timeout=timeout), second

    def counters(self, device=None, node=None):
        """The sums over all processes of the fabric or of a node, past and present, by name."""
        chosen = ["--node", node] if node else []
        devices = json.loads(self.softhca("counters", "--json", *chosen).stdout)
        return devices[device or ("mlx5_0" if "mlx5_0" in devices else "softhca0")]

    def nodes(self):
        listing = json.loads(self.softhca("ps", "--json").stdout)
        return {node["name"]: node for node in listing["nodes"]}

    def close(self):
        for process in self.processes:
            process.close()
        reports = [file.read_text() for file in self.directory.glob("sanitizer.*")]
        errors = [text for text in reports if "ERROR" in text or "runtime error" in text]
        errors += filter(None, (file.read_text() for file in self.directory.glob("races.json")))
        shutil.rmtree(self.directory)
        assert not errors, "\n".join(errors)
