"""Build a policy for a Cortex-M4, and run its self-test in QEMU: `python run.py policy.c`.

It needs Debian's gcc-arm-none-eabi, libnewlib-arm-none-eabi and qemu-system-arm, or their like.
"""

import re
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

HERE = Path(__file__).absolute().parent
COMPILE = (
    "arm-none-eabi-gcc -mcpu=cortex-m4 -mthumb -mfloat-abi=hard -mfpu=fpv4-sp-d16 -O2 "
    "-std=c99 -pedantic -Wall -Werror -ffunction-sections -fdata-sections"
)
LINK = "-nostartfiles --specs=nano.specs -Wl,--gc-sections -lm"
EMULATE = "qemu-system-arm -machine netduinoplus2 -display none -serial none -semihosting -kernel"


class Result(NamedTuple):
    passed: bool
    flash_bytes: int
    """The whole firmware, with the self-test and the functions of the C library that it uses."""
    stack_bytes: int
    """The frame of policy_act, as the compiler reports it."""


def run_self_test(source):
    source = Path(source).absolute()
    name = re.search(r"int (\w+)_self_test", source.read_text())[1]
    with tempfile.TemporaryDirectory() as folder:

        def build(*command):
            return subprocess.check_output(command, cwd=folder, text=True)

        build(*COMPILE.split(), "-fstack-usage", "-c", source, "-o", "policy.o")
        inputs = (
            HERE / "main.c",
            "policy.o",
            f"-DSELF_TEST={name}_self_test",
            f"-T{HERE / 'link.ld'}",
        )
        build(*COMPILE.split(), *inputs, *LINK.split(), "-o", "firmware.elf")
        text, data = build("arm-none-eabi-size", "firmware.elf").splitlines()[1].split()[:2]
        frame = re.search(rf"{name}_act\t(\d+)", Path(folder, "policy.su").read_text())[1]
        emulated = subprocess.run([*EMULATE.split(), "firmware.elf"], cwd=folder, timeout=60)
    return Result(emulated.returncode == 0, int(text) + int(data), int(frame))


if __name__ == "__main__":
    print(result := run_self_test(sys.argv[1]))
    sys.exit(not result.passed)
