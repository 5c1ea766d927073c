"""Builds exported C as a user would, and calls it knowing only its header."""

import ctypes
import json
import re
import shutil
import subprocess

import numpy as np
import pytest

STRICT = ["-std=c99", "-pedantic", "-Wall", "-Wextra", "-Werror"]
COMPILERS = [name for name in ("gcc", "clang") if shutil.which(name)]
needs_a_compiler = pytest.mark.skipif(not COMPILERS, reason="Neither GCC nor Clang is installed.")

_TYPES = {
    "float": "f",
    "double": "d",
    "signed char": "b",
    "unsigned char": "B",
    "short": "h",
    "unsigned short": "H",
    "long": "l",
    "long long": "q",
    "unsigned long long": "Q",
    "char": "b",
}


def call(*command, **keywords):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, **keywords)
    assert done.returncode == 0, (done.stdout + done.stderr)[:3000]
    return done.stdout + done.stderr


def load(source, *flags):
    """Build without a warning under each compiler, and load the last build."""
    for compiler in COMPILERS:
        library = source.with_name(f"{compiler}-{len(list(source.parent.iterdir()))}.so")
        call(compiler, *STRICT, "-O2", *flags, "-shared", "-fPIC", source, "-o", library, "-lm")
    return ctypes.CDLL(str(library))


def pointer(array):
    return array.ctypes.data_as(ctypes.c_void_p)


class CPolicy:
    def __init__(self, source, prefix="policy"):
        self.header = source.with_suffix(".h").read_text()
        self.sizes = dict(re.findall(r"#define (\w+) (\d+)", self.header))
        self.members = {}
        """The member for each field whose comment begins with its full name."""
        structs = re.findall(r"typedef struct \{\n(.*?)\n\} \w+;", self.header, re.DOTALL)
        self.input, self.action, self.state = (np.zeros((), self._dtype(x)) for x in structs)
        library = load(source)
        self._act, self._reset, self.self_test = (
            library[f"{prefix}_{name}"] for name in ("act", "reset", "self_test")
        )
        self.state["carry"] = np.nan
        self.reset()

    def _dtype(self, struct):
        fields = []
        for line in struct.splitlines():
            kind, name, sizes, path = re.match(
                r' *([a-z ]+) (\w+)((?:\[\w+\])*);(?: /\* ("(?:[^"\\]|\\.)*"))?', line
            ).groups()
            shape = tuple(int(self.sizes.get(x, x)) for x in re.findall(r"\w+", sizes))
            fields.append((name, _TYPES[kind], shape))
            self.members[json.loads(path) if path else name] = name
        return np.dtype(fields, align=True)

    def reset(self):
        self._reset(pointer(self.state))

    def __call__(self, **members):
        """Set members of the input, or their first rows. Return the action and its validity."""
        for name, value in members.items():
            target = self.input[name]
            target[(slice(len(value)),) if target.ndim and np.ndim(value) else ...] = value
        valid = self._act(pointer(self.state), pointer(self.input), pointer(self.action))
        return self.action.copy(), valid
