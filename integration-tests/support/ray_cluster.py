"""Runs a command beside a Ray cluster of one node: `python -m ray_cluster FOLDER COMMAND...`.

Start it with `WITHOUT_NETWORK`, since Ray would look for a cloud's metadata service.
"""

import fcntl
import os
import socket
import struct
import subprocess
import sys
from pathlib import Path

WITHOUT_NETWORK = ("unshare", "--map-root-user", "--net", "--pid", "--kill-child", "--mount-proc")
ADDRESS = "127.0.0.1:6379"
_SET_INTERFACE_FLAGS, _UP = 0x8914, 1

if __name__ == "__main__":
    assert [name for _, name in socket.if_nameindex() if name.startswith(("e", "w"))] == []
    with socket.socket() as handle:
        fcntl.ioctl(handle, _SET_INTERFACE_FLAGS, struct.pack("16sH14x", b"lo", _UP))
    flags = ["--node-ip-address=127.0.0.1", "--num-cpus=4", "--object-store-memory=80000000"]
    flags += [f"--temp-dir={sys.argv[1]}", "--include-dashboard=false", "--disable-usage-stats"]
    ray = Path(sys.executable).with_name("ray")
    os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"  # so that its address is the loopback's
    subprocess.run([ray, "start", "--head", *flags], check=True, stdout=subprocess.DEVNULL)
    os.execv(sys.argv[2], sys.argv[2:])
