"""Run a command beside a one-node Ray cluster, which RAY_ADDRESS names to it.

    unshare --net python ray_cluster.py COMMAND...

Starting Ray looks up cloud metadata addresses, so this refuses to run where there is a network.
"""

import fcntl
import os
import socket
import struct
import subprocess
import sys
import tempfile
from pathlib import Path

GET_FLAGS, SET_FLAGS, UP = 0x8913, 0x8914, 1  # SIOCGIFFLAGS, SIOCSIFFLAGS, IFF_UP
INTERFACE = struct.Struct("16sH22x")


def bring_up_loopback_alone():
    with socket.socket() as handle:
        # In a new namespace every interface is down, the loopback too.
        for _, name in socket.if_nameindex():
            reply = fcntl.ioctl(handle, GET_FLAGS, INTERFACE.pack(name.encode(), 0))
            if INTERFACE.unpack(reply)[1] & UP:
                sys.exit(f"{name} is up; run this in a new network namespace")
        fcntl.ioctl(handle, SET_FLAGS, INTERFACE.pack(b"lo", UP))


def main(command):
    bring_up_loopback_alone()
    # A short path, because Ray puts sockets in it.
    with tempfile.TemporaryDirectory(dir="/tmp", ignore_cleanup_errors=True) as home:
        Path(home, "ray_bootstrap_config.yaml").write_text("{}")
        os.environ.update(
            RAY_USAGE_STATS_ENABLED="0",
            RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0",
            HOME=home,
            RAY_TMPDIR=home,
        )
        import ray

        cluster = ray.init(address="local", include_dashboard=False, resources={"TPU": 0})
        try:
            named = os.environ | {"RAY_ADDRESS": cluster.address_info["gcs_address"]}
            return subprocess.run(command, env=named).returncode
        finally:
            ray.shutdown()


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
