"""A private network for the engine, which opens a UDP port on every interface and has no option to prevent it."""

import fcntl
import os
import shutil
import socket
import struct
import subprocess
import sys

_SIOCSIFFLAGS = 0x8914
_IFF_UP = 1


def isolated(command: list[str]) -> list[str]:
    """Returns a command that runs `command` in a new network namespace, which has loopback and nothing else."""
    return ["unshare", "--user", "--map-root-user", "--net", sys.executable, "-m", __name__, *command]


def available() -> bool:
    """Returns whether network namespaces can be made. They cannot on macOS, in most containers and on some Linuxes."""
    return bool(shutil.which("unshare")) and subprocess.run(isolated(["true"]), capture_output=True).returncode == 0


if __name__ == "__main__":
    with socket.socket() as handle:  # Loopback starts switched off.
        fcntl.ioctl(handle, _SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", _IFF_UP))
    os.execvp(sys.argv[1], sys.argv[1:])
