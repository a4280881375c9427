"""Work that is done once, and results that are never stale for it. These tests count calls and bytes, not time."""

import dataclasses
import gc
import sys
import tracemalloc

import numpy as np
import pytest
from helpers import ROOT, calibrated, model, native, random, span, with_state
from native_layers import dense, outputs_last, weight_of

import multiquant as mq
from multiquant import nn
from multiquant._base.fingerprints import fingerprint
from multiquant.backend_api import selection
from multiquant.quant import ranges, weight_ranges
from multiquant.simulate import integer_eval

host = pytest.mark.only("numpy")


@pytest.fixture
def searches(monkeypatch):
    """The shape of each tensor whose range is searched for."""
    shapes = []
    monkeypatch.setattr(weight_ranges, "_results", weight_ranges._Results())
    for name in ("mse", "percentile", "learned"):

        def counted(scheme, blocks, search=ranges.RULES[name].measure):
            shapes.append(tuple(blocks.shape))
            return search(scheme, blocks)

        monkeypatch.setitem(ranges.RULES, name, dataclasses.replace(ranges.RULES[name], measure=counted))
    return shapes


@pytest.mark.parametrize("weights", ["int8/channel/mse", "int8/percentile(90)"])
def test_a_graph_s_weights_are_searched_once(searches, weights):
    x, norm = random(8, 6), with_state(nn.BatchNorm(5), {"weight": random(5), "running_var": 3})
    q = mq.quantize(nn.Sequential(nn.Linear(6, 5), norm, nn.Linear(5, 3)), mq.Config(weights), example=x)
    mq.calibrate(q, x, batch_size=4)
    np.testing.assert_array_equal(mq.predict(q, x, batch_size=4), mq.convert(q)(x))
    assert [np.prod(shape) for shape in searches] == [30, 15]


def test_a_step_size_that_is_not_initialized_is_searched_once(searches):
    x = random(8, 6)
    q = mq.quantize(nn.Linear(6, 5), mq.Config("int4/channel", "uint8/dynamic"), example=x)
    mq.predict(q, x, batch_size=4)
    assert searches == [(1, 6, 5)]


def test_a_layer_s_weights_are_searched_again_only_when_they_change(searches):
    layer = nn.Linear(11, 2) if mq.backend() == "numpy" else dense(11, 2)
    q, x = mq.quantize_layers(layer, mq.Config("int8/channel/percentile(90)", "float")), np.eye(11)
    for count, weight in enumerate([random(11, 2), random(11, 2, seed=1)], 1):
        mq.nn.state.write(weight_of(q), outputs_last(q, weight))
        bias = mq.to_numpy(q.bias)
        scale = np.abs(np.percentile(weight, [10, 90], axis=0)).max(0) / 127
        mq.calibrate(q, x, batch_size=6)
        expected = np.clip(np.rint(weight / scale), -127, 127) * scale + bias
        np.testing.assert_allclose(mq.predict(q, x, batch_size=6), expected, atol=1e-6)
        assert len(searches) == count


def test_a_remembered_search_gives_what_a_training_call_finds():
    quantizer, weight = nn.Quantizer("int5/channel/mse", role="weights", channels=8), random(64, 8)
    expected = mq.to_numpy(quantizer(weight))
    for _ in range(2):
        np.testing.assert_array_equal(mq.to_numpy(quantizer.eval()(weight)), expected)


@host
def test_remembered_searches_take_bounded_memory(searches, monkeypatch):
    monkeypatch.setattr(weight_ranges, "_MOST_BYTES", 3000)  # two entries
    quantizer = nn.Quantizer("int8/mse", role="weights").eval()
    for size in (1, 2, 1, 3, 1, 2):
        quantizer(random(size))
    assert [shape[1] for shape in searches] == [1, 2, 3, 2]


def by_optimizer(q):
    mq.optim.SGD(q, lr=2.0).step({"weight": mq.tensor(mq.to_numpy(q.weight))})


WRITES = {
    "numpy": [lambda q: np.negative(q.weight, out=np.asarray(q.weight))],
    "torch": [
        lambda q: q.weight.data.neg_(),
        lambda q: np.negative(view := q.weight.detach().numpy(), out=view),
        lambda q: setattr(q.weight, "data", -q.weight.data),
        by_optimizer,
    ],
    "tensorflow": [
        lambda q: q.weight.assign(-q.weight),
        lambda q: q.weight.value.assign_sub(2 * q.weight),
        by_optimizer,
    ],
    "mindspore": [
        lambda q: q.weight.set_data(-q.weight),
        lambda q: np.negative(view := q.weight.asnumpy(), out=view),
        by_optimizer,
    ],
}


def test_every_kind_of_write_reaches_the_next_prediction_and_nothing_else_rebuilds_the_program():
    layer, x = with_state(nn.Linear(2, 1, bias=False), {"weight": 0.5}), span(-1, 1, 2)
    q, expected = calibrated(layer, x), x[:, :1]
    replaced = [lambda q: setattr(q, "weight", nn.Parameter(-mq.to_numpy(q.weight)))]
    for write in [*WRITES[mq.backend()], *replaced]:
        np.testing.assert_allclose(mq.predict(q, x), expected, atol=0.02)
        program = integer_eval._caches[q]._interpreter
        mq.predict(q, x)
        assert integer_eval._caches[q]._interpreter is program
        write(q)
        expected = -expected
    np.testing.assert_allclose(mq.predict(q, x), expected, atol=0.02)


def test_predict_neither_copies_the_weights_nor_keeps_a_copy():
    x, size = random(1, 1024), 4 * 1024 * 1024
    mq.predict(calibrated(nn.Linear(1024, 2), x), x)  # imports and compiles
    q = calibrated(nn.Linear(1024, 1024), x)
    tracemalloc.start()
    try:
        mq.predict(q, x)
        gc.collect()
        kept = tracemalloc.get_traced_memory()[0]
        tracemalloc.reset_peak()
        mq.predict(q, x)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert kept < 1.5 * size  # the program's codes, as int8 and as the float32 operand of the framework's kernel
    assert peak - kept < 0.1 * size
    view = selection.part("exact").view  # a framework's own copy would not be traced
    assert np.shares_memory(view(q.weight), view(q.weight))


def lines_run(function):
    """The number of lines of Python that a call runs."""
    count, before = 0, sys.gettrace()

    def on_event(frame, event, argument):
        nonlocal count
        count += event == "line"
        return on_event

    sys.settrace(on_event)
    try:
        function()
    finally:
        sys.settrace(before)
    return count


def residual_net(blocks, width):
    layers = (nn.Linear(width, width) for _ in range(blocks))
    return nn.Sequential(*(model(lambda self, x: x + mq.ops.relu(self.fc(x)), fc=fc) for fc in layers))


@host
def test_each_further_layer_costs_quantize_and_onnx_export_the_same_work():
    def work(blocks):
        net, x = residual_net(blocks, 2), random(2, 2)
        q = calibrated(net, x)
        return lines_run(lambda: mq.quantize(net, example=x)), lines_run(lambda: mq.export(q, "q.onnx", check=x))

    _, few, more, most = np.array([work(blocks) for blocks in (1, 4, 8, 32)])  # the first call imports
    np.testing.assert_allclose((most - more) / 24, (more - few) / 4, rtol=0.01)


@host
def test_more_weights_cost_quantize_no_more_lines_and_a_fixed_number_of_copies():
    def work(width):
        net, x = residual_net(2, width), random(1, width)
        lines = lines_run(lambda: mq.quantize(net, example=x))
        tracemalloc.start()
        try:
            mq.quantize(net, example=x)
            return lines, tracemalloc.get_traced_memory()[1] / (2 * 4 * width**2)
        finally:
            tracemalloc.stop()

    _, (few_lines, few_copies), (lines, copies) = map(work, (2, 300, 1000))
    assert lines == few_lines and copies <= few_copies


@host
def test_a_fingerprint_tells_any_change_of_values_but_not_their_order_in_memory():
    x = random(300, 301)
    one_bit = x.copy()
    one_bit.view(np.uint32)[-1, -1] ^= 1
    two_signs = np.where(np.isin(np.arange(x.size), [1, 3]).reshape(x.shape), -x, x)
    others = [
        x,
        one_bit,
        two_signs,
        -x,
        x[::-1],
        x[:, ::-1],
        np.roll(x, 2),
        x.reshape(301, 300),
        x.view(np.int32),
        x[:0],
        x[0, 0],
    ]
    assert len({fingerprint([np.asarray(other)]) for other in others}) == len(others)
    assert fingerprint([np.asfortranarray(x)]) == fingerprint([x])


def filled(x):
    out = x.new_zeros(x.shape)
    for step in range(x.shape[1]):
        out[:, step] = x[:, step].tanh()
    return out


@pytest.mark.only("torch")
def test_a_checkpoint_with_the_quadratic_graph_of_a_filled_buffer_still_loads_into_the_model():
    path, x = ROOT / "tests/frozen/filled-buffer.safetensors", random(8, 4, 3)
    with pytest.warns(UserWarning, match="now has the file's nodes"):
        q = mq.load(path, into=mq.quantize(native(filled), example=x))
    np.testing.assert_array_equal(mq.predict(q, x), mq.predict(mq.load(path), x))
    np.testing.assert_allclose(mq.predict(q, x), np.tanh(x), atol=0.03)


@pytest.mark.only("torch")
def test_a_buffer_that_a_loop_fills_gives_a_graph_that_is_linear_in_the_steps():
    x = random(2, 32, 4)
    short, long = (mq.trace(native(filled), example=x[:, :steps]) for steps in (8, 32))
    assert len(long._graph.nodes) <= 4 * len(short._graph.nodes)
    np.testing.assert_allclose(mq.predict(long, x), np.tanh(x), atol=1e-6)
