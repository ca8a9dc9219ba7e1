"""A mount namespace whose /etc, /usr and /var are overlays, to spare the machine's own."""
import contextlib
import os
import shutil
import subprocess
from pathlib import Path

import pytest

from processes import GROUP, IS_ROOT, USER, Process, free_port

# Root's own /opt holds the overlays' changes, and an installation that only root can change.
SET_UP = """
mount -t tmpfs -o mode=755 none /opt
mount -t tmpfs none /dev/shm
for top in etc usr var; do
    mkdir -p /opt/changes/$top /opt/work/$top
    mount -t overlay -o lowerdir=/$top,upperdir=/opt/changes/$top,workdir=/opt/work/$top none /$top
done
mkdir /opt/bin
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
        for top in "etc", "usr", "var":
            assert (self.root / top).stat().st_dev != os.stat(f"/{top}").st_dev
        self.processes = contextlib.ExitStack()

    def start(self, script, env=None):
        """Runs a shell as root, with nothing of softhca in its environment."""
        process = Process([shutil.which("nsenter"), "--target", self.holder.pid, "--mount", "sh",
                           "-ec", script],
                          env={"PATH": self.path, "LC_ALL": "C", **(env or {})})
        return self.processes.enter_context(contextlib.closing(process))

    def run(self, script, check=True, env=None):
        return self.start(script, env).wait(check)

    def ping_pong(self):
        """With no `softhca run`, and so only where the adapter is enabled."""
        port = free_port()
        command = f"exec {AS_USER} ibv_rc_pingpong -g 0 -n 10 -p {port}"
        self.start(command).wait_for_listener(port)
        assert "10 iters in" in self.run(f"{command} 127.0.0.1").stdout

    def changes(self):
        """The files of /etc that have been written, with their modes and bytes."""
        return {file.name: (file.stat().st_mode, file.read_bytes())
                for file in (self.root / "opt/changes/etc").rglob("*") if file.is_file()}

    def close(self):
        self.processes.close()
        self.holder.close()
