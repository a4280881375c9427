"""The built package, away from the checkout, beside one framework."""

import json
import shutil
import sys
import zipfile
from pathlib import Path

import pytest
from helpers import ROOT, python, succeeded

pytestmark = pytest.mark.slow


def share_compiled_kernels(package):
    """numba takes a cached kernel only if its source file has the same hash, and compiles it otherwise."""
    for source, target in ((ROOT / "multiquant", package), (ROOT / "backends", package / "backends")):
        for cached in source.rglob("*.nb[ic]"):
            copy = target / cached.relative_to(source)
            if copy.parent.parent.is_dir():  # else the wheel lacks that folder, and must go on lacking it
                copy.parent.mkdir(exist_ok=True)
                shutil.copy(cached, copy)


def test_a_wheel_built_from_the_sdist_runs_the_demo(tmp_path):
    for name in ("multiquant", "backends"):
        shutil.copytree(ROOT / name, tmp_path / "source" / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("setup.py", "pyproject.toml", "README.md", "LICENSE", "NOTICE"):
        shutil.copy(ROOT / name, tmp_path / "source")
    succeeded(python("-m", "build", "--no-isolation", "--outdir", "dist", "source", PYTHONPATH=""))
    (wheel,) = Path("dist").glob("*.whl")
    with zipfile.ZipFile(wheel) as archive:
        assert {name.split("/")[0].split("-")[0] for name in archive.namelist()} == {"multiquant"}
        wanted = ("py.typed", "backends/torch/ops.py", "targets/c/kernels/common.c")
        assert {f"multiquant/{name}" for name in wanted} <= set(archive.namelist())
        archive.extractall("site")
    share_compiled_kernels(Path("site/multiquant"))

    # This environment's packages, less two frameworks and the editable install.
    installed = next(Path(entry) for entry in sys.path if entry.endswith("site-packages"))
    for entry in installed.iterdir():
        if not any(word in entry.name for word in ("multiquant", "tensorflow", "keras", "mindspore")):
            Path("site", entry.name).symlink_to(entry)
    succeeded(python("-m", "venv", "--without-pip", "bare"))
    options = {"executable": tmp_path / "bare/bin/python", "PYTHONPATH": str(tmp_path / "site")}
    report = json.loads(succeeded(python("-m", "multiquant", "demo", "--json", **options)))
    assert [(run["backend"], list(run["opened_on"])) for run in report["runs"]] == [("torch", ["numpy"])]
    assert report["runs"][0]["accuracy"] >= 0.97
    assert list(report["missing"]) == ["tensorflow", "mindspore"]
