"""tests/backend runs on the backend that MULTIQUANT_BACKEND names; tests/project starts its own processes."""

import contextlib
import functools
import runpy
import signal

import pytest
import speedups
from helpers import SLOW_BACKENDS, STARTUP
from hypothesis import HealthCheck, settings

import multiquant as mq

runpy.run_path(str(STARTUP / "sitecustomize.py"))
settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, max_examples=25, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")

# The files that `make quick` runs on the slow backends too: those that lean most on a backend's own code.
QUICK_ON_ALL_BACKENDS = (
    "test_conformance",
    "test_export",
    "test_mixed_precision",
    "test_modules",
    "test_native_models",
    "test_quantize_layers",
    "test_trace",
    "test_training",
)


def pytest_addoption(parser):
    parser.addoption("--downloads", action="store_true", help="also run the tests that download pretrained models")
    parser.addoption("--thorough", action="store_true", help="also run the longest tests")


def pytest_configure():
    """A shell's background job ignores SIGINT, and so would each process that a test starts.

    Tests press Ctrl-C, and end launchers with it. `fit` defers it only while Python's own handler is in place.
    """
    signal.signal(signal.SIGINT, signal.default_int_handler)


def pytest_report_header():
    return f"multiquant backend: {mq.backend()} (`make test` runs all four)"


def is_left_to_faster_backends(item):
    runs_on_all = item.path.parent.name == "backend" and not item.get_closest_marker("only")
    return runs_on_all and mq.backend() in SLOW_BACKENDS and not item.path.stem.startswith(QUICK_ON_ALL_BACKENDS)


@pytest.hookimpl(tryfirst=True)  # so that -m sees the marks that this adds
def pytest_collection_modifyitems(config, items):
    def applies(item):
        only = item.get_closest_marker("only")
        trains = item.get_closest_marker("trains")
        if any(item.get_closest_marker(name) and not config.getoption(name) for name in ("downloads", "thorough")):
            return False
        return not (only and mq.backend() not in only.args) and not (trains and mq.backend() == "numpy")

    config.hook.pytest_deselected(items=[item for item in items if not applies(item)])
    items[:] = filter(applies, items)
    for item in items:
        if item.get_closest_marker("compiles") or is_left_to_faster_backends(item):
            item.add_marker("slow")
        item.runtest = functools.partial(speedups.with_a_roomy_stack, item.runtest)
    # A compiler leaves the heap in pieces, after which MindSpore's eager operations take up to three times as long.
    items.sort(key=lambda item: item.get_closest_marker("compiles") is not None)


@pytest.fixture(autouse=True, scope="session")
def quicker_graphs():
    with speedups.tensorflow_without_stack_traces() if mq.backend() == "tensorflow" else contextlib.nullcontext():
        yield


@pytest.fixture(autouse=True)
def seeded_in_a_scratch_folder(tmp_path, monkeypatch):
    mq.seed(0)
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def unrecognized(monkeypatch):
    """Attention and masks stay the ops that they were written with, as those do that no pattern fits."""
    monkeypatch.setattr("multiquant.passes.recognizing._MERGES", ())
