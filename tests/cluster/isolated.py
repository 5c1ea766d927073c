"""Runs a scenario of `scenarios.py` in a network namespace that has nothing but loopback."""

import fcntl
import os
import socket
import struct
import subprocess
import sys
from pathlib import Path

import pytest

UNSHARE = ["unshare", "--net", "--map-root-user"]
_SET_FLAGS, _UP = 0x8914, 1


def isolated(scenario, folder):
    """Its home is the folder, so that nothing of the user's own Ray or Spark applies."""
    if sys.platform != "linux" or subprocess.run([*UNSHARE, "true"], check=False).returncode:
        pytest.skip("needs a network namespace of its own")
    variables = {k: x for k, x in os.environ.items() if not k.startswith(("RAY_", "SPARK_"))}
    variables |= {"HOME": str(folder), "PYTHONPATH": os.pathsep.join(sys.path)}
    variables |= {"SPARK_LOCAL_IP": "127.0.0.1", "SPARK_LOCAL_HOSTNAME": "localhost"}
    command = [*UNSHARE, sys.executable, "-m", __name__, scenario]
    subprocess.run(command, cwd=folder, env=variables, check=True, timeout=600)
    assert (folder / "passed").exists()


if __name__ == "__main__":
    with socket.socket() as handle:
        fcntl.ioctl(handle, _SET_FLAGS, struct.pack("16sH22x", b"lo", _UP))
    from tests.cluster import scenarios

    getattr(scenarios, sys.argv[1])()
    Path("passed").touch()
