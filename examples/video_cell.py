"""A convolutional LSTM cell that finds an object which is no longer in view.

A square shows in the first frame only, and the model has to mark it in the last. It is called once
for each frame, as on a device, with its state fed back, and at the end so are its exported files.
MULTIQUANT_BACKEND chooses the framework.
"""

import tempfile

import numpy as np
import onnxruntime
from ai_edge_litert.interpreter import Interpreter

import multiquant as mq
from multiquant import nn, ops

FRAMES, WIDTH = 3, 4


class Cell(nn.Module):
    def __init__(self):
        super().__init__()
        self.gates = nn.Conv2d(2 * WIDTH, 4 * WIDTH, 3, padding="same")

    def forward(self, x, state):
        h, c = ops.split(state, 2)
        i, f, g, o = ops.split(self.gates(ops.concat([x, h])), 4)
        c = ops.sigmoid(f) * c + ops.sigmoid(i) * ops.tanh(g)
        h = ops.sigmoid(o) * ops.tanh(c)
        return h, ops.concat([h, c])


class Detector(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Conv2d(1, WIDTH, 2, stride=2)
        self.cell = Cell()
        self.head = nn.Conv2d(WIDTH, 1, 1)

    def forward(self, frame, state):
        h, state = self.cell(ops.relu6(self.stem(frame)), state)
        return ops.upsample(self.head(h), 2), state


class OverFrames(nn.Module):
    def __init__(self, detector):
        super().__init__()
        self.detector = detector

    def forward(self, clip, state):
        for step in range(FRAMES):
            heat, state = self.detector(clip[:, step], state)
        return heat, state


def make_clips(count, size, seed):
    generator = np.random.default_rng(seed)
    marks = np.eye((size // 2) ** 2)[generator.integers((size // 2) ** 2, size=count)]
    marks = marks.reshape(count, size // 2, size // 2, 1).repeat(2, 1).repeat(2, 2)
    clips = generator.uniform(0, 0.2, (count, FRAMES, size, size, 1))
    clips[:, 0] += marks
    return (clips, np.zeros((count, size // 2, size // 2, 2 * WIDTH))), marks


def loss(outputs, marks):
    heat, state = outputs
    return ops.cross_entropy(ops.flatten(heat), ops.flatten(marks) / 4) + 0.01 * ops.mean(state * state)


def share_found(step, size, remember=True):
    (clips, state), marks = make_clips(100, size, seed=1)
    for time in range(FRAMES):
        heat, state = step(np.float32(clips[:, time]), np.float32(state * remember))
    return marks.reshape(100, -1)[np.arange(100), heat.reshape(100, -1).argmax(1)].mean()


def by_predict(frame, state):
    return mq.predict(detector, (frame, state))


def by_onnx(frame, state):
    return session.run(["output", "output_1"], {"input": frame, "input_1": state})


def by_tflite(frame, state):
    outputs = runner(input=frame, input_1=state)
    return outputs["output"], outputs["output_1"]


mq.seed(0)
(clips, start), marks = make_clips(256, 8, seed=0)
pinned = {"activations": "uint8/fixed(-6,6)"}
config = mq.Config(activations="uint8/minmax", delay=FRAMES * 16, overrides={"cell.concat": pinned, "output_1": pinned})
detector = mq.quantize(Detector(), config, example=(clips[:1, 0], start[:1]), state={"input_1": "output_1"})
mq.fit(OverFrames(detector), ((clips, start), marks), epochs=6, batch_size=32, lr=0.03, loss=loss)

print("found at 8x8, the size in training:", share_found(by_predict, 8))
print("found at 20x20:", share_found(by_predict, 20))
print("found at 8x8 without the state:", share_found(by_predict, 8, remember=False))

shapes = {"input": (None, None, None, 1), "input_1": (None, None, None, 2 * WIDTH)}
with tempfile.TemporaryDirectory() as folder:
    session = onnxruntime.InferenceSession(mq.export(detector, f"{folder}/cell.onnx", shapes=shapes).path)
    runner = Interpreter(mq.export(detector, f"{folder}/cell.tflite", shapes=shapes).path).get_signature_runner()
    print("found at 20x20 from the ONNX file:", share_found(by_onnx, 20))
    print("found at 20x20 from the TFLite file:", share_found(by_tflite, 20))
