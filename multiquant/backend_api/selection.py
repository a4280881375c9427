"""Chooses this process's backend and device, and loads backends and their optional parts."""

import functools
import importlib
import importlib.util
import os
import sys
from typing import Any

from .._base import InvalidValue, MissingPackage, nearest
from .contract import PARTS, Kernels, Runtime, Training

FRAMEWORKS = ("torch", "tensorflow", "mindspore")
BACKENDS = (*FRAMEWORKS, "numpy")
_ALIASES = {"pytorch": "torch", "tf": "tensorflow", "ms": "mindspore"}

_selected: str | None = None
_packages: dict[str, Any] = {}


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


# The packages that each extra installs, other than the frameworks' extras.
EXTRAS = {
    "onnx": ("onnx", "onnxruntime"),
    "tflite": ("ai_edge_litert",),
    "report": ("jinja2", "tensorboardX"),
    "compressed-tensors": ("transformers", "compressed_tensors"),
}


def has_extra(name: str) -> bool:
    return all(map(is_installed, EXTRAS[name]))


def require_extra(name: str, what: str) -> None:
    if not has_extra(name):
        raise MissingPackage(f"{what} needs {' and '.join(EXTRAS[name])}: {install_hint(name)}.")


def load(name: str) -> Any:
    """A backend's package, whose `OPS` and `RUNTIME` have been given the optional members. It imports the framework."""
    if name not in _packages:  # tf.function warns when it meets the import machinery
        _packages[name] = _import(name)
    return _packages[name]


def _import(name: str) -> Any:
    try:
        package = importlib.import_module(f"multiquant.backends.{name}")
        kernels, training = _new_part("kernels", name, package), _new_part("training", name, package)
    except ImportError as error:
        raise MissingPackage(
            f"The {name} backend could not be loaded ({error}). To repair it, {install_hint(name)}."
        ) from error
    # As plain attributes of a module, these cost no extra look-up, and every compiler can follow them.
    for target, found, kind in ((package.OPS, kernels, Kernels), (package.RUNTIME, training, Training)):
        vars(target).update({member: getattr(found, member) for member in vars(kind) if not member.startswith("_")})
    return package


def _new_part(module: str, name: str, package: Any) -> Any:
    kind, path = PARTS[module], f"{package.__name__}.{module}"
    if importlib.util.find_spec(path) is not None:
        kind = getattr(importlib.import_module(path), kind.__name__)
    return kind(name, package.OPS, package.RUNTIME)


def runtime() -> Runtime:
    return load(backend()).RUNTIME


@functools.cache  # which also keeps AutoGraph out of the import machinery
def part(module: str, name: str | None = None) -> Any:
    """An optional part of the backend `name`, or of the selected one. `contract.PARTS` lists them."""
    name = name or backend()
    return _new_part(module, name, load(name))


def prefer(name: str) -> None:
    """Select this backend, whatever the environment says, unless one is already in use."""
    global _selected
    if _selected is None:
        require(name)
        _selected = name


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
