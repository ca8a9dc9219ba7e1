"""Debian's iPXE on `softhca pci`. Its driver, hermon, shares no code with Linux's."""
import random

from guests import SOCKETS, TIMEOUT, pc, with_card

TFTP_LISTENS = "grep -qs ':0045 ' /proc/net/udp"
SCRIPT = """#!ipxe
set net0/ip {address}
set net0/netmask 255.255.255.0
ifopen net0 || goto end
:again
imgfetch --name file tftp://{server}/file || goto again
imgexec file
ifstat
ifclose
:end
echo This is the end.
prompt
"""


def fetch_with_ipxe(server, release, address, card_options):
    """Boots iPXE on the fabric of a Linux guest, which serves it a script of 100 kB. The script
    adds up its own numbers. Returns iPXE's console, and what its card has printed."""
    directory = server.directory / f"ipxe-{address}"
    directory.mkdir()
    directory.chmod(0o777)
    numbers = random.Random(address).choices(range(10000, 100000), k=2000)
    (directory / "file").write_text(
        "#!ipxe\n" + "".join(f"inc sum {number} # {'.' * 34}\n" for number in numbers) +
        "echo The sum is ${sum}.\n")
    (directory / "script").write_text(SCRIPT.format(address=address, server=server.address))
    serving = server.serve(
        f"{SOCKETS} offer /run/jobs/{directory.name}/file {server.address} 69", TFTP_LISTENS)

    fabric, socket, console = server.fabric, directory / "socket", directory / "console"
    card = fabric.spawn("softhca", "pci", "--socket", socket, "--fabric", fabric.path,
                        *card_options)
    card.wait_for(socket.exists)
    qemu = server.start_qemu([*pc(server.parts()), *with_card(socket, console, "256M"),
                              "-kernel", server.parts() / "ipxe" / release,
                              "-initrd", directory / "script"])

    def text():
        return console.read_text(errors="replace") if console.exists() else ""

    try:
        qemu.wait_for(lambda: "This is the end." in text(), TIMEOUT)
        assert f"The sum is {sum(numbers)}." in text()
    except AssertionError as failure:
        raise AssertionError(f"{failure}\n{text()}\ncard: {card}\n{serving}") from None
    finally:
        complaints = card.stderr
        qemu.close()
        card.close()
    serving.wait()
    return text(), complaints
