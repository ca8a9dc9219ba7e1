"""A mount namespace whose /etc is an overlay, so that nothing done there reaches the machine's."""
import contextlib
import os
import shutil
import subprocess
from pathlib import Path

import pytest

from processes import GROUP, IS_ROOT, USER, Process

# Root's own /opt holds the overlay's changes, and an installation that only root can change.
SET_UP = """
mount -t tmpfs -o mode=755 none /opt
mount -t tmpfs none /dev/shm
mkdir /opt/changes /opt/work /opt/bin
mount -t overlay -o lowerdir=/etc,upperdir=/opt/changes,workdir=/opt/work none /etc
cp "$0"/softhca "$0"/libsofthca.so /opt/bin
echo ready
read never
"""
AS_USER = f"setpriv --reuid={USER} --regid={GROUP} --clear-groups"


class PrivateEtc:
    def __init__(self, build):
        if not IS_ROOT:
            pytest.skip("needs root")
        if build.sanitizer:
            pytest.skip("needs a library built without sanitizers")
        self.path = f"/opt/bin:{build.directory}:/usr/bin:/usr/sbin"
        self.holder = Process(["unshare", "--mount", "--propagation", "private", "sh", "-ec",
                               SET_UP, build.directory], stdin=subprocess.PIPE)
        self.holder.wait_for_output("ready\n")
        self.root = Path(f"/proc/{self.holder.pid}/root")
        assert (self.root / "etc").stat().st_dev != os.stat("/etc").st_dev
        self.processes = contextlib.ExitStack()

    def start(self, script):
        """Runs a shell as root, with nothing of softhca in its environment."""
        process = Process([shutil.which("nsenter"), "--target", self.holder.pid, "--mount", "sh",
                           "-ec", script], env={"PATH": self.path, "LC_ALL": "C"})
        return self.processes.enter_context(contextlib.closing(process))

    def run(self, script, check=True):
        return self.start(script).wait(check)

    def changes(self):
        """The files of /etc that have been written, with their modes and bytes."""
        return {file.name: (file.stat().st_mode, file.read_bytes())
                for file in (self.root / "opt/changes").rglob("*") if file.is_file()}

    def close(self):
        self.processes.close()
        self.holder.close()
