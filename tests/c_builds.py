"""Exported C code, built with each compiler and for each core, and held to the integer program."""

import shutil
import sys
import tempfile
import warnings
from pathlib import Path

import numpy as np
import pytest
from helpers import ROOT

import multiquant as mq
from multiquant._base import trees

sys.path.append(str(ROOT / "examples/cortex_m"))
import emulator

SANITIZERS = ["-fsanitize=address,undefined", "-fno-sanitize-recover=all"]
HOST_BOARD = """
#include <stdio.h>
#include "board.h"
static FILE *inputs, *outputs;
int board_read(void *to, uint32_t bytes) { return fread(to, bytes, 1, inputs ? inputs : (inputs = fopen("inputs.bin", "rb"))) == 1; }
void board_write(const void *from, uint32_t bytes) { fwrite(from, bytes, 1, outputs ? outputs : (outputs = fopen("outputs.bin", "wb"))); }
uint32_t board_ticks(void) { return 0; }
void board_spin(uint32_t rounds) { (void)rounds; }
"""  # noqa: E501


def needs(*tools):
    if missing := [name for name in tools if not shutil.which(name)]:
        pytest.skip(f"this machine has no {', '.join(missing)}")


def written(q, path="net.c", **options):
    """Export without the compilation that `export` does itself."""
    with pytest.MonkeyPatch.context() as patch, warnings.catch_warnings(action="ignore"):
        patch.setenv("CC", "no-such-compiler")
        return mq.export(q, path, **options)


def on_host(report, inputs, compiler, *flags):
    needs(compiler)
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "host.c").write_text(HOST_BOARD)
        sources = [emulator.HERE / "main.c", "host.c", Path(report.path).resolve()]
        options = [*emulator.WARNINGS, "-pedantic", *flags, *emulator.prepare(report, inputs, folder)]
        emulator.call(compiler, *options, *sources, "-o", "main", folder=folder)
        emulator.call("env", "ASAN_OPTIONS=detect_leaks=0", "./main", folder=folder)
        return emulator.results(report, folder)[2]


def run(report, inputs, where):
    """`where` is a compiler for this machine, or a core and an optimization level."""
    name, *flags = where.split()
    if name in emulator.CORES:
        needs(*emulator.TOOLS)
        return emulator.run(report, inputs, name, *flags, measures_flash=False).outputs
    return on_host(report, inputs, name, *(flags or ["-std=c99", *SANITIZERS]))


def stored(value, codes):
    """As TFLite's io="int8" has them: unsigned codes move down by half their span."""
    return np.int64(codes) - {"uint8": 128, "uint16": 32768}.get(value.dtype, 0)


def cases(q, inputs):
    """The codes of the inputs, and of the integer program's outputs for them, as C stores both."""
    program, codes = mq.convert(q), []
    for value, x in zip(program.inputs, inputs, strict=True):
        nearest = x if value.scale is None else np.rint(x / value.scale) + value.zero_point
        codes.append(np.int64(np.where(x < 0, -1, 1) if value.binary else np.clip(nearest, value.qmin, value.qmax)))
    samples = [trees.leaves(program.run(*(x[None] for x in sample))) for sample in zip(*codes, strict=True)]
    outputs = map(np.concatenate, zip(*samples, strict=True))
    return list(map(stored, program.inputs, codes)), list(map(stored, program.outputs, outputs))


def assert_exact(q, inputs, *places):
    report, (codes, expected) = written(q, check=tuple(x[:1] for x in inputs)), cases(q, inputs)
    for where in places:
        for index, (y, wanted) in enumerate(zip(run(report, codes, where), expected, strict=True)):
            np.testing.assert_array_equal(y, wanted, f"output {index} on {where}")
    return report
