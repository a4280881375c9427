"""The real runtimes. Each runs in a process of its own, so that a crash there ends no user's program."""

import dataclasses
import os
import shlex
import shutil

from ...backend_api import selection


@dataclasses.dataclass(frozen=True)
class Runtime:
    """A module of this package. `is_timed` says whether its speed here tells anything about its speed in use."""

    label: str
    packages: tuple[str, ...]
    extra: str
    is_timed: bool = True
    has_arena: bool = False
    compiles: bool = False  # whether it needs a C compiler

    @property
    def is_installed(self) -> bool:
        has_compiler = not self.compiles or shutil.which(c_compiler()[0]) is not None
        return has_compiler and all(map(selection.is_installed, self.packages))


def c_compiler() -> list[str]:
    return shlex.split(os.environ.get("CC", "")) or ["cc"]


RUNTIMES = {
    "onnx_runtime": Runtime("ONNX Runtime", ("onnxruntime",), "onnx"),
    "open_vino": Runtime("OpenVINO", ("openvino",), "openvino"),
    "litert": Runtime("LiteRT with XNNPACK", ("ai_edge_litert",), "tflite"),
    "litert_reference": Runtime("LiteRT's reference kernels", ("ai_edge_litert",), "tflite", is_timed=False),
    "micro": Runtime("TFLite Micro", ("tflite_micro",), "tflite-micro", is_timed=False, has_arena=True),
    "host_c": Runtime("the host's C compiler", (), "", is_timed=False, compiles=True),
    "vela": Runtime("Vela", ("ethosu.vela",), "ethos-u", is_timed=False),
}
