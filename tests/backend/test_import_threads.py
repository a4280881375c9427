"""Importing a native model patches its framework, which other threads share."""

import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from helpers import random

import multiquant as mq
from multiquant.backend_api import selection

pytestmark = pytest.mark.only("torch", "tensorflow", "mindspore")


def doubling(during_call):
    """A native model that doubles its input."""

    def forward(self, x):
        during_call()
        return x * 2.0

    return type("Doubling", (selection.runtime().MODULE_TYPE,), {selection.part("importer").METHOD: forward})()


def patched_function():
    """One of the functions that the importer replaces."""
    if mq.backend() == "tensorflow":
        import tensorflow as tf

        return tf.nn.gelu
    return type(mq.tensor(0.0)).tolist


def test_two_threads_import_one_after_the_other():
    x, original, overlaps = random(2, 3), patched_function(), []
    both_inside = threading.Barrier(2)

    def meet():
        if patched_function() is not original:
            try:
                overlaps.append(both_inside.wait(timeout=1))
            except threading.BrokenBarrierError:
                return

    with ThreadPoolExecutor(2) as pool:
        graphs = list(pool.map(lambda model: mq.trace(model, x), [doubling(meet), doubling(meet)]))
    assert both_inside.broken and not overlaps
    assert patched_function() is original
    for graph in graphs:
        np.testing.assert_array_equal(mq.predict(graph, x), x * 2)


@pytest.mark.only("torch")
def test_another_thread_does_not_see_the_patches():
    import torch

    seen = []

    def look():
        with ThreadPoolExecutor(1) as pool:
            seen.append((torch.compiler.is_compiling(), pool.submit(torch.compiler.is_compiling).result()))

    mq.trace(doubling(look), random(2, 3))
    assert set(seen) == {(False, False), (True, False)}
