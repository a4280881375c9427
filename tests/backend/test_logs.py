"""TensorBoard events and Chrome traces."""

import itertools
import json
import sys
import time
import types
from pathlib import Path

import numpy as np
import pytest
from helpers import assert_same_state, calibrated, few_digits, random, refused, small_net
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import multiquant as mq
from multiquant import nn
from multiquant.train import logbook


@pytest.mark.trains
def test_tensorboard_reads_back_what_fit_logged(monkeypatch):
    # This tells TensorBoard to read with its own code, where it would import TensorFlow.
    monkeypatch.setitem(sys.modules, "tensorboard.compat.notf", types.ModuleType("notf"))
    monkeypatch.setattr(logbook, "_STEPS_BETWEEN", 5)
    x, y = few_digits(6)
    net = nn.Sequential(nn.Flatten(), nn.Linear(64, 10))
    config = mq.Config(overrides={"input": {"activations": "uint2/fixed(0,1)"}})
    q, twin = (mq.quantize(net, config, example=x) for _ in range(2))
    options = {"epochs": 2, "batch_size": 2, "validation": (x, y), "seed": 0}
    history = mq.fit(q, (x, y), **options, log_dir="logs/run")
    events = EventAccumulator("logs/run", {"histograms": 0}).Reload()
    for name, figures in history.items():
        assert [(event.step, event.value) for event in events.Scalars(name)] == [
            (3, np.float32(figures[0])),
            (6, np.float32(figures[1])),
        ]
    assert [event.step for event in events.Scalars("running/loss")] == [5]
    state = mq.state_dict(q)
    low, high, scale = (events.Scalars(f"{kind}/1.output_quant")[-1].value for kind in ("min", "max", "scale"))
    assert (low, high) == (state["1.output_quant.min"], state["1.output_quant.max"])
    assert scale == pytest.approx((high - low) / 255)
    histogram, rounded = events.Histograms("values/input.output_quant")[-1].histogram_value, np.rint(x[:2] * 3) / 3
    assert (histogram.num, histogram.sum) == (128, pytest.approx(rounded.sum()))
    assert [count for count in histogram.bucket if count] == np.unique(rounded, return_counts=True)[1].tolist()
    assert events.Histograms("values/1.weight_quant")[-1].histogram_value.num == 640
    mq.fit(twin, (x, y), **options)
    assert_same_state(state, mq.state_dict(twin))


@pytest.mark.trains
def test_a_log_dir_that_is_a_file_is_refused_before_training():
    net = small_net()
    Path("taken").touch()
    before = mq.state_dict(net)
    with refused(OSError, "'taken'"):
        mq.fit(net, few_digits(8), log_dir="taken")
    assert_same_state(mq.state_dict(net), before)


def events_of(path):
    events = json.loads(Path(path).read_text())["traceEvents"]
    assert all(event["ph"] == "X" and event["dur"] >= 0 and {"pid", "tid", "ts"} <= event.keys() for event in events)
    spans = [(event["ts"], event["ts"] + event["dur"]) for event in events]
    assert not any(a < c < b < d for (a, b), (c, d) in itertools.permutations(spans, 2)), "events have to nest"
    return events


def test_a_trace_has_each_node_with_its_quantizers_apart():
    x = few_digits(200)[0]
    q = calibrated(small_net(), x)
    before = mq.state_dict(q)
    mq.profile(q, 2 * x, "trace.json")
    assert_same_state(mq.state_dict(q), before)
    events = events_of("trace.json")
    names = {
        kind: [event["name"] for event in events if event["cat"] == kind] for kind in ("batch", "node", "quantizer")
    }
    assert names["batch"] == ["batch 0", "batch 1"]
    assert names["node"] == ["input", "0", "3", "4"] * 2
    assert (
        names["quantizer"]
        == ["input.output_quant", *(f"{i}.{x}_quant" for i in "04" for x in ("weight", "output"))] * 2
    )


def test_durations_are_those_of_the_clock(monkeypatch):
    """With a clock that moves only while a layer works, so that nothing here depends on the machine."""
    now = [0]

    class Slow(nn.Module):
        def forward(self, x):
            now[0] += 7_000_000
            return x

    monkeypatch.setattr(time, "perf_counter_ns", lambda: now[0])
    mq.profile(nn.Sequential(Slow(), nn.Linear(2, 2, weight_quant=Slow())), random(3, 2), "trace.json")
    assert [(event["cat"], event["name"], event["dur"]) for event in events_of("trace.json")] == [
        ("module", "0", 7000),
        ("quantizer", "1.weight_quant", 7000),
        ("module", "1", 7000),
        ("module", "model", 14000),
        ("batch", "batch 0", 14000),
    ]
