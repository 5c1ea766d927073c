"""Builds and runs an exported policy with this machine's C compiler."""

import shutil
import subprocess
import tempfile
from collections.abc import Mapping
from pathlib import Path

from tropism.utils.errors import TropismError


def find() -> str | None:
    """Return a compiler that runs. Without its developer tools, macOS has a `cc` that does not."""
    for compiler in filter(None, map(shutil.which, ("cc", "gcc", "clang"))):
        if subprocess.run([compiler, "--version"], capture_output=True).returncode == 0:
            return compiler
    return None


def run(compiler: str, files: Mapping[str, str], data: bytes) -> bytes:
    """Build a program that reads the file `in` and writes the file `out`, and return the latter."""
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        for file, text in files.items():
            (folder / file).write_text(text, "utf-8")
        (folder / "in").write_bytes(data)
        sources = [file for file in files if file.endswith(".c")]
        build = [compiler, "-std=c99", "-O2", *sources, "-o", "check.exe", "-lm"]
        for command in build, [str(folder / "check.exe")]:
            done = subprocess.run(command, cwd=folder, capture_output=True, errors="replace")
            if done.returncode:
                raise TropismError(
                    f"The policy's C could not be checked with {compiler}, so nothing was written. "
                    f"{Path(command[0]).name} ended with {done.returncode}: {done.stderr[:2000]}"
                )
        return (folder / "out").read_bytes()
