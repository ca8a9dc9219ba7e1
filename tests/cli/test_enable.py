"""softhca enable and disable, always on an /etc of the test's own."""
import contextlib
import json

import pytest

from private_etc import AS_USER, PrivateEtc
from processes import GROUP, USER, free_port

DEVICES = "ls /sys/class/infiniband"


@pytest.fixture
def machine(build):
    with contextlib.closing(PrivateEtc(build)) as made:
        yield made


def test_every_process_has_the_adapter_until_disable(machine):
    said = machine.run("SOFTHCA_NODE=mine softhca enable --devices 2").stdout
    assert set(machine.changes()) == {"ld.so.preload", "softhca.conf"}
    assert all(word in said for word in ("/etc/ld.so.preload", "/opt/bin/libsofthca.so",
                                         "/etc/softhca.conf", "SOFTHCA_DEVICES=2"))
    assert "mine" not in said
    for prefix in "", "env -i", f"{AS_USER} env -i", f"sudo -u '#{USER}'":
        seen = machine.run(f"{prefix} ibv_devices").stdout
        assert "softhca1" in seen and "softhca2" not in seen
    assert machine.run(f"SOFTHCA_DEVICES=1 {DEVICES}").stdout == "softhca0\n"
    assert "softhca2" in machine.run(f"softhca run --devices 3 {DEVICES}").stdout
    machine.run("fork_client_asan")
    assert "ok       enabled" in machine.run("softhca doctor").stdout

    assert "run 'softhca disable' first" in machine.run("softhca enable", check=False).stderr
    assert "sudo" in machine.run(f"{AS_USER} softhca disable", check=False).stderr
    machine.run("softhca disable")
    assert machine.changes() == {}
    assert "softhca" not in machine.run("ls /sys/class/infiniband*/*", check=False).stdout
    assert machine.run("softhca disable").stdout == "softhca is not enabled\n"


@pytest.mark.parametrize("text", ["", r"\n", r"libm.so.6\n", "libm.so.6",
                                  r"# was /lib/libsofthca.so\nlibm.so.6 libdl.so.2"])
def test_disable_gives_back_the_very_file(machine, text):
    machine.run(f"printf '{text}' >/etc/ld.so.preload; chmod 664 /etc/ld.so.preload")
    before = machine.changes()
    machine.run("softhca enable")
    maps = machine.run("cat /proc/self/maps").stdout
    assert "libsofthca.so" in maps and ("libm.so" in maps) == ("libm" in text)
    machine.run("softhca disable")
    assert machine.changes() == before


def test_disable_keeps_what_was_added_meanwhile(machine):
    machine.run("softhca enable; echo libm.so.6 >>/etc/ld.so.preload; softhca disable")
    assert machine.changes()["ld.so.preload"][1] == b"libm.so.6\n"


REAL_DEVICE = "mount -t tmpfs none /sys/class; mkdir -p /sys/class/infiniband/mlx5_0"


@pytest.mark.parametrize("script, words", [
    (f"{AS_USER} softhca enable", "only root"),
    (f"{REAL_DEVICE}; softhca enable", "mlx5_0"),
    ("echo junk >/opt/bin/libsofthca.so; softhca enable", "finds no device"),
    (f"chown {USER} /opt/bin; softhca enable", "can change /opt/bin"),
    ("chmod 666 /opt/bin/libsofthca.so; softhca enable", "can change /opt/bin/libsofthca.so"),
    ("chmod 700 /opt/bin; softhca enable", "cannot read /opt/bin"),
    ("mv /opt/bin '/opt/a b'; '/opt/a b/softhca' enable", "cannot hold"),
    ("softhca enable --fabric '/dev/shm/a #b'", "cannot hold"),
    ("softhca enable --net absent0", "absent0"),
    ("ln -s /opt/gone /etc/ld.so.preload; softhca enable", "is a link"),
])
def test_a_refusal_changes_nothing(machine, script, words):
    refused = machine.run(script, check=False)
    assert refused.returncode and words in refused.stderr
    assert machine.changes() == {}


def test_a_loader_file_that_cannot_be_written_leaves_no_settings(machine):
    machine.run("touch /etc/ld.so.preload; mount --bind -r /etc/ld.so.preload /etc/ld.so.preload")
    before = machine.changes()
    refused = machine.run("softhca enable", check=False)
    assert "cannot write /etc/ld.so.preload" in refused.stderr and not refused.stdout
    assert machine.changes() == before


def test_force_hides_a_real_device(machine):
    assert "do not see mlx5_0" in machine.run(f"{REAL_DEVICE}; softhca doctor").stdout
    machine.run("softhca enable --force")
    assert machine.run(DEVICES).stdout == "softhca0\n"
    assert machine.run("ls /sys/class").stdout.split() == ["infiniband", "infiniband_verbs"]


def test_a_set_user_id_program_takes_no_setting_from_its_caller(machine):
    machine.run("install -m 4755 /usr/bin/ibv_devices /opt/bin/privileged")
    assert "use 'softhca enable'" in machine.run(f"{AS_USER} softhca doctor privileged",
                                                 check=False).stdout
    machine.run("softhca enable --devices 2")
    machine.run(f"{AS_USER} softhca doctor privileged")
    seen = machine.run(f"{AS_USER} env SOFTHCA_DEVICES=3 SOFTHCA_MLX5=1 SOFTHCA_NODE=a "
                       "SOFTHCA_FABRIC=/opt/made privileged").stdout
    assert "softhca1" in seen and "softhca2" not in seen
    assert not (machine.root / "opt/made").exists()


def test_nor_does_a_child_that_it_starts_with_its_rights(machine):
    machine.run("install -m 4755 /usr/bin/setpriv /opt/bin/privileged; softhca enable --devices 2")
    seen = machine.run(f"{AS_USER} env SOFTHCA_DEVICES=3 SOFTHCA_FABRIC=/opt/made "
                       f"privileged --reuid=0 {DEVICES}").stdout
    assert seen.split() == ["softhca0", "softhca1"]
    assert not (machine.root / "opt/made").exists()


def test_a_set_group_id_program_joins_only_a_shared_fabric(machine):
    """The program prints its address once it has a QP. It then finds no server."""
    command = f"{AS_USER} privileged -g 0 -p {free_port()} 127.0.0.1"
    machine.run("install -m 2755 /usr/bin/ibv_rc_pingpong /opt/bin/privileged; softhca enable")
    refused = machine.run(command, check=False)
    assert "cannot join its caller's fabric" in refused.stderr and "QPN" not in refused.stdout
    machine.run("softhca disable; mkdir -m 777 /dev/shm/all; softhca enable --fabric /dev/shm/all")
    assert "QPN" in machine.run(command, check=False).stdout


def test_the_settings_may_be_edited(machine):
    machine.run(r"softhca enable; printf '\r\n softhca_devices = 2\r\n' >>/etc/softhca.conf")
    assert machine.run(DEVICES).stdout.split() == ["softhca0", "softhca1"]
    machine.run("""echo 'SOFTHCA_DEVICES="3"' >>/etc/softhca.conf""")
    assert "softhca2" in machine.run(DEVICES).stdout
    machine.run("echo DEVICES=2 >>/etc/softhca.conf")
    assert "/etc/softhca.conf: line 5" in machine.run("ibv_devices", check=False).stderr
    machine.run("softhca disable")
    assert machine.changes() == {}


def test_root_and_a_user_talk_in_a_shared_fabric(machine):
    machine.run(f"install -d -m 770 -g {GROUP} /dev/shm/all; softhca enable --fabric /dev/shm/all")
    port = free_port()
    server = machine.start(f"exec ib_write_bw -F -n 50 -p {port}")
    server.wait_for_listener(port)
    machine.run(f"{AS_USER} ib_write_bw -F -n 50 -p {port} 127.0.0.1")
    server.wait()
    counters = json.loads(machine.run(f"{AS_USER} softhca counters --json").stdout)
    assert counters["softhca0"]["sent_bytes"] >= 50 << 16
