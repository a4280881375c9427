"""A recurrent layer that is called once for each frame, with its state carried from call to call."""

import numpy as np
import pytest
from helpers import FRAMEWORKS, model, random, refused, rows
from native_layers import framework, subclassed
from tflite_micro import runtime as micro

import multiquant as mq
from multiquant import nn, ops

host = pytest.mark.only("numpy")
SEQUENCES = random(16, 12, 3)


def streaming(kind, target=None):
    """The float model for whole sequences, and a quantized one for a frame."""
    layer, count = kind(3, 4), 2 if kind is nn.LSTM else 1

    def frame(self, x, *state):
        outputs, new = self.layer(x, state if count == 2 else state[0])
        return outputs, *(new if count == 2 else [new])

    state = {f"input_{index + 1}": f"output_{index + 1}" for index in range(count)}
    example = (SEQUENCES[:1, :1], *[np.zeros((1, 4), np.float32)] * count)
    return layer, mq.quantize(model(frame, layer=layer), mq.Config(target=target), example=example, state=state)


def frame_by_frame(call, x, state):
    outputs = []
    for time in range(x.shape[1]):
        y, *state = call(x[:, time : time + 1], *state)
        outputs.append(y)
    return np.concatenate(outputs, 1)


@pytest.mark.parametrize("kind", [nn.GRU, nn.LSTM])
def test_frames_on_micro_have_eval_modes_bits_and_follow_the_whole_sequence(kind):
    layer, q = streaming(kind, "tflite-micro")
    mq.calibrate(q, SEQUENCES, time_axis=1)
    report = mq.export(q, "net.tflite")
    interpreter, zeros = (
        micro.Interpreter.from_file(report.path),
        [np.zeros((1, 4), np.float32)] * (len(report.inputs) - 1),
    )

    def on_micro(*inputs):
        for index, x in enumerate(inputs):
            interpreter.set_input(x, index)
        interpreter.invoke()
        return [interpreter.get_output(index).copy() for index in range(len(inputs))]

    found = frame_by_frame(on_micro, SEQUENCES[:1], zeros)
    np.testing.assert_array_equal(found, frame_by_frame(lambda *x: mq.predict(q, x), SEQUENCES[:1], zeros))
    np.testing.assert_allclose(found, mq.predict(layer, SEQUENCES[:1])[0], atol=0.03)


@host
@pytest.mark.parametrize("target", ["onnxruntime", "openvino", "litert", "c"])
@pytest.mark.parametrize("kind", [nn.GRU, nn.LSTM])
def test_a_frame_reaches_each_target(kind, target):
    q = mq.calibrate(streaming(kind, target)[1], SEQUENCES, time_axis=1)
    report = mq.export(q, {"litert": "net.tflite", "c": "net.c"}.get(target, "net.onnx"))
    assert report.samples and report.mean_lsb < 0.2


def test_calibration_sees_the_state_that_a_sequence_builds_up():
    net, ones = model(lambda self, x, total: (total + x,)), np.ones((4, 10, 2), np.float32)
    config = mq.Config(activations="uint8/minmax")
    q = mq.quantize(net, config, example=(ones[:, 0], ones[:, 0]), state={"input_1": "output"})
    assert mq.convert(mq.calibrate(q, ones, time_axis=1)).outputs[0].scale == pytest.approx(10 / 255)


@host
def test_time_axis_is_checked():
    with refused(ValueError, "time_axis", "state="):
        mq.calibrate(mq.quantize(nn.Linear(3, 2), example=SEQUENCES[:, 0]), SEQUENCES, time_axis=1)
    with refused(ValueError, "time_axis=2", "(16, 12, 3)"):
        mq.calibrate(streaming(nn.GRU)[1], SEQUENCES, time_axis=2)


@pytest.mark.only(*FRAMEWORKS)
def test_a_native_gru_takes_its_state_as_an_input():
    def frame(self, x, h):
        if mq.backend() == "tensorflow":
            return self.gru(x, initial_state=h)
        y, h = self.gru(x, h[None])
        return y, h[0]

    f, zeros = framework(), np.zeros((16, 4), np.float32)
    if mq.backend() == "tensorflow":
        net = subclassed(frame, gru=f.layers.GRU(4, return_sequences=True, return_state=True))
    else:
        net = subclassed(frame, gru=f.nn.GRU(3, 4, batch_first=True))
    q = mq.quantize(net, example=(SEQUENCES[:, :1], zeros), state={"input_1": "output_1"})
    mq.calibrate(q, SEQUENCES, time_axis=1)
    assert rows(q)["gru"]["op"] == "gru"
    found = frame_by_frame(lambda *x: mq.predict(q, x), SEQUENCES, [zeros])
    np.testing.assert_allclose(found, mq.predict(net, (SEQUENCES, zeros))[0], atol=0.04)


@host
def test_refine_carries_the_state_too():
    layer = nn.Linear(3 + 4, 4)
    net = model(lambda self, x, h: (ops.tanh(self.mix(ops.concat([x, h]))),), mix=layer)
    example, state = (SEQUENCES[:, 0], np.zeros((16, 4))), {"input_1": "output"}
    plain, refined = (mq.quantize(net, mq.Config("int3/channel"), example=example, state=state) for _ in range(2))
    mq.calibrate(plain, SEQUENCES, time_axis=1)
    mq.refine(refined, SEQUENCES, time_axis=1)

    def run(model):
        return frame_by_frame(lambda x, h: mq.predict(model, (x[:, 0], h)) * 2, SEQUENCES, [example[1]])

    assert np.square(run(refined) - run(net)).mean() < np.square(run(plain) - run(net)).mean()
