"""Exported C code, compiled by this machine's compiler and used as its header describes it."""

import ctypes
import re
import subprocess
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from ..ports import Port

_ALIGNMENT = 16


def ports_of(header: str) -> tuple[str, list[Port], list[Port]]:
    """The prefix of the header's names, its inputs and its outputs."""
    (prefix,), macros = re.findall(r"^void (\w+)_run\(", header, re.MULTILINE), _macros(header)
    inputs, outputs = list[Port](), list[Port]()
    for const, dtype, name in re.findall(rf"^(const )?(int\d+)_t \*{prefix}_(\w+)\(", header, re.MULTILINE):
        shape, scale, zero = (macros.get(f"{prefix}_{name}_{x}".upper()) for x in ("shape", "scale", "zero_point"))
        sizes = tuple(map(int, re.findall(r"\d+", shape or "")))
        port = Port(name, sizes, dtype, float(np.float32(scale)) if scale else None, int(zero or 0))
        (outputs if const else inputs).append(port)
    return prefix, inputs, outputs


def _macros(header: str) -> dict[str, str]:
    return {name: text.strip("()f") for name, text in re.findall(r"^#define (\w+) (.+)$", header, re.MULTILINE)}


class Session:
    def __init__(self, content: bytes, header: bytes, compiler: Sequence[str]) -> None:
        prefix, self.inputs, self.outputs = ports_of(header.decode())
        macro = prefix.upper()
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "net.c").write_bytes(re.sub(rb'#include ".*"', lambda _: header, content, count=1))
            flags = ["-O2", "-shared", "-fPIC", "net.c", "-o", "net.so"]
            done = subprocess.run([*compiler, *flags], cwd=folder, capture_output=True, check=False)
            if done.returncode:
                raise RuntimeError(f"It ended with status {done.returncode}. {done.stderr.decode(errors='replace')}")
            library = ctypes.CDLL(str(Path(folder, "net.so")))
        memory = np.zeros(int(_macros(header.decode())[f"{macro}_ARENA_BYTES"]) + _ALIGNMENT, np.int8)
        self._arena, self._run = memory[-memory.ctypes.data % _ALIGNMENT :], library[f"{prefix}_run"]
        self._address = ctypes.c_void_p(self._arena.ctypes.data)
        self._views = [self._view(library[f"{prefix}_{port.name}"], port) for port in (*self.inputs, *self.outputs)]

    def _view(self, accessor: Any, port: Port) -> Any:
        accessor.restype = ctypes.c_void_p
        start = accessor(self._address) - self._arena.ctypes.data
        return np.ndarray([size or 0 for size in port.shape], port.dtype, self._arena, start)

    def run(self, inputs: Sequence[Any]) -> list[Any]:
        for view, x in zip(self._views, inputs, strict=False):
            view[...] = x
        self._run(self._address)
        return [view.copy() for view in self._views[len(inputs) :]]
