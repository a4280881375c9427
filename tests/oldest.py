"""Runs the conformance suite and the quick tests on the oldest versions that pyproject.toml admits.

    python tests/oldest.py [BACKEND ...]

Each backend gets an environment in build/oldest, since the frameworks' oldest versions do not go together.
"""

import os
import re
import subprocess
import sys
import tomllib
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
EXTRA_FOR = {"numpy": None, "torch": "torch", "tensorflow": "tensorflow-cpu", "mindspore": "mindspore"}
RUNTIMES = ["onnx", "tflite", "openvino", "tflite-micro", "ethos-u", "report"]
TOOLS = ["pytest", "hypothesis", "matplotlib", "tensorboard"]


def floors(requirements):
    return [re.sub(">=", "==", line, count=1) for line in requirements if not line.startswith("multiquant")]


def requirements(backend):
    """The frameworks and transformers have floors of their own for the small packages, so only NumPy's run pins all."""
    extras = PROJECT["optional-dependencies"]
    shared = PROJECT["dependencies"] + [line for name in RUNTIMES for line in extras[name]]
    if backend == "numpy":
        return floors(shared)
    pinned = [line for line in shared if line.startswith(("numpy", "onnx"))] + extras[EXTRA_FOR[backend]]
    return floors(pinned) + ["transformers"] * (backend == "torch")


def passes(backend):
    folder = ROOT / "build/oldest" / backend
    venv.create(folder, with_pip=True)
    extras = ",".join(filter(None, [EXTRA_FOR[backend], *RUNTIMES]))
    commands = [
        ["pip", "install", "--quiet", "--editable", f".[{extras}]", *requirements(backend), *TOOLS],
        ["multiquant", "conformance", "--backend", backend],
        ["pytest", "-q", "-rfEs", "-m", "not slow", "tests/backend"],
    ]
    settings = {"MULTIQUANT_BACKEND": backend, "NUMBA_CACHE_DIR": str(folder / "kernels"), "OMP_NUM_THREADS": "1"}
    # TensorFlow 2.18 leaves oneDNN off on some CPUs, and then has no channels-first convolution.
    settings["TF_ENABLE_ONEDNN_OPTS"] = "1"
    options = {"cwd": ROOT, "env": os.environ | settings}
    return all(subprocess.run([folder / "bin/python", "-m", *x], **options).returncode == 0 for x in commands)


if __name__ == "__main__":
    if unknown := set(sys.argv[1:]) - EXTRA_FOR.keys():
        sys.exit(f"{', '.join(unknown)} is no backend. Give some of {', '.join(EXTRA_FOR)}.")
    results = {backend: passes(backend) for backend in sys.argv[1:] or EXTRA_FOR}
    for backend, has_passed in results.items():
        print(f"{backend}: {'passed' if has_passed else 'FAILED'}")
    sys.exit(not all(results.values()))
