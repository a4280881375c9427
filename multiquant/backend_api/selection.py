"""Which backend and device this process uses."""

import importlib
import importlib.util
import os
import sys
from typing import Any

from .._base.errors import InvalidValue, MissingPackage, nearest
from .contract import Runtime

FRAMEWORKS = ("torch", "tensorflow", "mindspore")
BACKENDS = (*FRAMEWORKS, "numpy")
_ALIASES = {"pytorch": "torch", "tf": "tensorflow", "ms": "mindspore"}

_selected: str | None = None


def backend() -> str:
    """The name of this process's backend: "torch", "tensorflow", "mindspore" or "numpy".

    It is settled at first need: by `MULTIQUANT_BACKEND`, else `TL_BACKEND`, else the one framework
    that is already imported, else the first that is installed.
    """
    global _selected
    if _selected is None:
        name = requested() or _default()
        require(name)
        _selected = name
    return _selected


def requested() -> str | None:
    """The backend that the environment names, if any."""
    for variable in ("MULTIQUANT_BACKEND", "TL_BACKEND"):
        if value := os.environ.get(variable, "").strip():
            return canonical(value, variable)
    return None


def canonical(value: str, source: str) -> str:
    name = value.strip().lower()
    name = _ALIASES.get(name, name)
    if name not in BACKENDS:
        raise InvalidValue(
            f"{source} is {value!r}, which is not a backend. Use one of {', '.join(BACKENDS)} "
            f"(the closest is {nearest(name, BACKENDS)})."
        )
    return name


def _default() -> str:
    imported = [name for name in FRAMEWORKS if sys.modules.get(name) is not None]
    return imported[0] if len(imported) == 1 else next(filter(is_installed, BACKENDS))


def is_installed(name: str) -> bool:
    if name in sys.modules:
        return sys.modules[name] is not None
    try:
        spec = importlib.util.find_spec(name)
    except ImportError:
        return False
    # A plain folder of that name, such as a log directory, has no origin.
    return spec is not None and spec.origin is not None


def install_hint(name: str) -> str:
    if name == "mindspore" and sys.version_info >= (3, 13):
        return "MindSpore has no build for this Python; use Python 3.11 or 3.12"
    return f'run pip install ".[{name}]" in a clone of multiquant'


def require(name: str) -> None:
    if not is_installed(name):
        raise MissingPackage(
            f"The {name} backend was asked for, but {name} is not installed: {install_hint(name)}. "
            f"Or set MULTIQUANT_BACKEND to one of {', '.join(filter(is_installed, BACKENDS))}."
        )


# The packages of each extra that is no framework.
EXTRAS = {"onnx": ("onnx", "onnxruntime"), "tflite": ("ai_edge_litert",), "report": ("jinja2", "tensorboardX")}


def has_extra(name: str) -> bool:
    return all(map(is_installed, EXTRAS[name]))


def require_extra(name: str, what: str) -> None:
    if not has_extra(name):
        raise MissingPackage(f"{what} needs {' and '.join(EXTRAS[name])}: {install_hint(name)}.")


def load(name: str) -> Any:
    """A backend's package. This imports its framework."""
    package = f"multiquant.backends.{name}"
    if hasattr(sys.modules.get(package), "RUNTIME"):  # tf.function warns when it meets the import machinery
        return sys.modules[package]
    try:
        return importlib.import_module(package)
    except ImportError as error:
        raise MissingPackage(
            f"The {name} backend could not be loaded ({error}). To repair it, {install_hint(name)}."
        ) from error


def runtime() -> Runtime:
    return load(backend()).RUNTIME


def part(module: str, name: str | None = None) -> Any:
    """A module that only some programs need, of the backend `name` or else the selected one."""
    name = name or backend()
    load(name)
    return importlib.import_module(f"multiquant.backends.{name}.{module}")


def do_without_framework() -> None:
    """Settle on NumPy, whatever the environment says, unless a backend is in use already."""
    global _selected
    _selected = _selected or "numpy"


def wants_gpu(has_gpu: bool) -> bool:
    """Whether new modules and tensors go on the GPU, by `MULTIQUANT_DEVICE`."""
    value = os.environ.get("MULTIQUANT_DEVICE", "")
    device = value.strip().lower()
    if device not in ("", "cpu", "gpu"):
        raise InvalidValue(f"MULTIQUANT_DEVICE is {value!r}. Set it to cpu or gpu, or leave it unset.")
    if device == "gpu" and not has_gpu:
        raise InvalidValue(
            f"MULTIQUANT_DEVICE is {value!r}, but {backend()} sees no GPU. "
            "Install a build of it for your GPU, or set the variable to cpu."
        )
    return has_gpu and device != "cpu"
