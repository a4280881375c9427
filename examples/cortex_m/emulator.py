"""Builds exported C code for a Cortex-M, runs it in QEMU, and counts its instructions.

It needs arm-none-eabi-gcc with newlib, and qemu-system-arm. An emulator counts instructions, and not cycles.
"""

import dataclasses
import math
import re
import shutil
import subprocess
import tempfile
from pathlib import Path

import numpy as np

HERE = Path(__file__).parent
TOOLS = ("arm-none-eabi-gcc", "arm-none-eabi-size", "qemu-system-arm")
WARNINGS = ["-Wall", "-Wextra", "-Werror"]
# With -icount shift=7, an instruction lasts 128 ns.
NANOSECONDS, ROUNDS = 128, 100_000


@dataclasses.dataclass(frozen=True)
class Core:
    flags: str
    board: str
    counter: int
    megahertz: int


CORES = {
    "M0+": Core("-mcpu=cortex-m0plus", "mps2-an385", 0x40028018, 25),  # the board has an M3, which runs M0+ code
    "M4": Core("-mcpu=cortex-m4", "mps2-an386", 0x40028018, 25),
    "M55": Core("-mcpu=cortex-m55 -mfloat-abi=hard", "mps3-an547", 0x49302018, 20),
}


@dataclasses.dataclass(frozen=True)
class Result:
    outputs: list  # the codes of each output, for all samples
    instructions: int  # the mean of a run
    flash: int  # the model's code and constants


def missing_tools():
    return [name for name in TOOLS if not shutil.which(name)]


def call(*command, folder):
    done = subprocess.run(list(map(str, command)), cwd=folder, capture_output=True, text=True, timeout=600, check=False)
    if done.returncode:
        raise RuntimeError(f"{command[0]} failed with status {done.returncode}.\n{done.stderr}")
    return done.stdout


def as_codes(port, x):
    """Floats as the codes that an input takes."""
    limits = np.iinfo(port.dtype)
    codes = np.rint(np.float32(x) * (np.float32(1) / np.float32(port.scale))) + port.zero_point
    return np.clip(codes, limits.min, limits.max).astype(port.dtype)


def prepare(report, inputs, folder):
    """Write model.h and inputs.bin for main.c. Returns the flags that turn the model's self-test on and find it."""
    header = Path(report.path).resolve().with_suffix(".h")
    (prefix,) = re.findall(r"void (\w+)_run\(void", header.read_text())
    lines = [f'#include "{header}"', f"#define ARENA_BYTES {prefix.upper()}_ARENA_BYTES", f"#define ROUNDS {ROUNDS}"]
    lines += [f"#define RUN {prefix}_run", f"#define SELF_TEST {prefix}_self_test"]
    for macro, ports in (("INPUTS", report.inputs[: len(inputs)]), ("OUTPUTS", report.outputs)):
        names = [f"{prefix}_{port.name}" for port in ports]
        lines.append(f"#define {macro}(DO) " + " ".join(f"DO({name}, {name.upper()}_SIZE)" for name in names))
    Path(folder, "model.h").write_text("\n".join(lines) + "\n")
    pairs = zip(report.inputs, inputs, strict=False)  # carried state comes last, and needs no input
    rows = [np.ascontiguousarray(x, port.dtype).reshape(-1, math.prod(port.shape)).view(np.int8) for port, x in pairs]
    np.concatenate(rows, 1).tofile(Path(folder, "inputs.bin"))
    return [f"-D{prefix.upper()}_SELF_TEST", "-I.", f"-I{HERE}"]


def results(report, folder):
    """The ticks of the known loop, the ticks of each run, and the outputs."""
    content = Path(folder, "outputs.bin").read_bytes()
    fields = [(port.name, port.dtype, port.shape) for port in report.outputs]
    runs = np.frombuffer(content, [*fields, (" ticks", "uint32")], offset=4)
    outputs = [runs[port.name].reshape(-1, *port.shape[1:]) for port in report.outputs]
    return int.from_bytes(content[:4], "little"), runs[" ticks"], outputs


def run(report, inputs, core="M4", level="-O2", measures_flash=True):
    """Run the code that `mq.export` reported on, after its self-test. `inputs` has the codes of each input."""
    chip, source, flash = CORES[core], Path(report.path).resolve(), 0
    compiler = [TOOLS[0], "-std=c99", "-mthumb", *chip.flags.split(), level, *WARNINGS]
    with tempfile.TemporaryDirectory() as folder:
        flags = [*prepare(report, inputs, folder), f"-DCOUNTER={chip.counter}", "-nostartfiles", f"-T{HERE}/link.ld"]
        call(*compiler, *flags, HERE / "main.c", HERE / "board.c", source, "-o", "main.elf", folder=folder)
        options = "-nic none -display none -monitor none -serial none -semihosting-config enable=on,target=native"
        counting = ["-icount", "shift=7,align=off,sleep=off"]
        call(TOOLS[2], "-M", chip.board, *options.split(), *counting, "-kernel", "main.elf", folder=folder)
        loop, ticks, outputs = results(report, folder)
        if measures_flash:
            call(*compiler, "-c", source, "-o", "model.o", folder=folder)
            flash = int(call(TOOLS[1], "model.o", folder=folder).split()[-3])
    per_tick = 1000 / chip.megahertz / NANOSECONDS
    if abs(loop * per_tick / (2 * ROUNDS) - 1) > 0.001:
        raise RuntimeError(f"A loop of {2 * ROUNDS} instructions was counted as {loop * per_tick:.0f}.")
    return Result(outputs, round(ticks.mean() * per_tick), flash)
