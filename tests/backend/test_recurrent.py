import numpy as np
import pytest
from helpers import calibrated, model, random, refused, rows, with_state

import multiquant as mq
from multiquant import nn, ops


def tagger(**options):
    def forward(self, x):
        outputs, (h, c) = self.lstm(x)
        return self.head(h), outputs, c

    return model(forward, lstm=nn.LSTM(3, 4, **options), head=nn.Linear(4, 2))


@pytest.mark.only("torch")
def test_lstm_equals_torchs():
    import torch

    ours, theirs, x = nn.LSTM(3, 4), torch.nn.LSTM(3, 4, batch_first=True), random(2, 5, 3)
    state = {name: value.detach().numpy() for name, value in theirs.named_parameters()}
    bias = state["bias_ih_l0"] + state["bias_hh_l0"]
    mq.load_state_dict(ours, {"weight_ih": state["weight_ih_l0"].T, "weight_hh": state["weight_hh_l0"].T, "bias": bias})
    expected, (h, c) = theirs(torch.tensor(x))
    torch.testing.assert_close(ours(x), (expected, (h[0], c[0])))


def test_a_quantized_lstm_takes_any_length_and_keeps_its_state_on_a_grid():
    net = tagger()
    q = calibrated(net, random(64, 6, 3))
    mq.save(q, "q")
    assert (rows(q)["lstm"]["weights"], rows(q)["lstm"]["bytes"]) == ("int8/channel", 7 * 16 + 2 * 4 * 16)
    for length in (1, 9):
        x = 0.5 * random(5, length, 3)
        _, outputs, c = found = mq.predict(mq.load("q"), x)
        for actual, expected in zip(found, mq.predict(net, x), strict=True):
            np.testing.assert_allclose(actual, expected, atol=0.02)
        for values, quantizer in ((outputs, q.lstm.output_quant), (c, q.lstm.cell_quant)):
            np.testing.assert_allclose(values / quantizer.scale, np.rint(values / quantizer.scale), atol=1e-3)


def test_an_lstms_own_weight_quantizers_are_kept():
    net, x = tagger(weight_quant="ternary"), random(8, 4, 3)
    np.testing.assert_equal(mq.predict(mq.trace(net, x), x), mq.predict(net, x))
    assert rows(calibrated(net, x))["lstm"]["weights"] == rows(net)["lstm"]["weights"] == "ternary"


@pytest.mark.trains
def test_a_quantized_lstm_learns_to_remember():
    x = np.sign(random(64, 3, 3))
    data = x, (x[:, 0, 0] > 0).astype(int)
    q = mq.quantize(model(lambda self, x: self.net(x)[0], net=tagger()), example=x)
    mq.fit(q, data, epochs=12, batch_size=32, lr=0.1)
    assert mq.evaluate(q, data)["accuracy"] > 0.95


def test_a_wrong_sequence_or_state_is_refused():
    with refused(ValueError, "(batch, time, features)", "(2, 3)"):
        nn.LSTM(3, 4)(random(2, 3))
    with refused(ValueError, "(2, 4)", "(2, 5)"):
        nn.LSTM(3, 4)(random(2, 1, 3), (random(2, 4), random(2, 5)))


def cell():
    return model(lambda self, x, h: ops.tanh(self.fc(ops.concat([x, h])) + h), fc=nn.Linear(4, 2))


def test_a_cell_in_a_loop_shares_its_quantizers_over_time():
    def forward(self, x):
        h = ops.zeros_like(x[:, 0])
        for step in range(x.shape[1]):
            h = self.cell(x[:, step], h)
        return h

    net, config = (
        model(forward, cell=cell()),
        mq.Config("int16", "uint16", overrides={"cell.add": {"activations": "uint16/fixed(-6,6)"}}),
    )
    short, long = (calibrated(net, random(32, length, 2), config) for length in (2, 5))
    assert mq.state_dict(short).keys() == mq.state_dict(long).keys()
    assert {row["range"] for name, row in rows(long).items() if name.startswith("cell.add")} == {(-6, 6)}
    np.testing.assert_allclose(mq.predict(long, random(32, 5, 2)), mq.predict(net, random(32, 5, 2)), atol=1e-3)


def test_a_carried_state_has_one_quantizer_which_only_the_output_moves():
    net = model(
        lambda self, x, h: (lambda new: (self.head(new), new))(self.cell(x, h)), cell=cell(), head=nn.Linear(2, 1)
    )
    x = random(16, 2)
    q = mq.quantize(net, example=(x, x), state={"input_1": "output_1"})
    q(x, 100 * x)
    assert not [name for name in mq.state_dict(q) if name.startswith("input_1")]
    assert rows(q)["input_1"]["range"] == rows(q)["cell.tanh"]["range"]
    assert max(map(abs, rows(q)["input_1"]["range"])) <= 1
    with refused(ValueError, "'output'", "(None, 1)"):
        mq.quantize(net, example=(x, x), state={"input_1": "output"})
    with refused(ValueError, "'h'", "'input_1'"):
        mq.quantize(net, example=(x, x), state={"h": "output_1"})


def test_a_cell_is_known_through_dropout_a_special_first_step_and_an_earlier_trace():
    def step(self, x, h):
        return ops.tanh(self.a(x) + self.b(ops.zeros_like(x) if h is None else h))

    def forward(self, x):
        h = None
        for index in range(3):
            h = self.drop(self.cell(x[:, index], h))
        return h

    net, x = model(forward, cell=model(step, a=nn.Linear(2, 2), b=nn.Linear(2, 2)), drop=nn.Dropout()), random(4, 3, 2)
    for wrapped in (net, mq.trace(net, x)):
        names = [
            name for name in mq.state_dict(mq.quantize(nn.Sequential(wrapped), example=x)) if "output_quant.max" in name
        ]
        assert {name.split(".")[2] for name in names if ".cell." in name} == {"a", "b", "add", "tanh"}


@pytest.mark.parametrize("name", ["output_2", "lstm.cell"])
def test_an_lstms_cell_state_can_be_pinned_by_itself(name):
    q = mq.quantize(
        tagger(), mq.Config(overrides={name: {"activations": "uint16/fixed(-6,6)"}}), example=random(1, 2, 3)
    )
    assert [str(getattr(q.lstm, f"{place}_quant").spec) for place in ("cell", "output", "gates")] == [
        "uint16/fixed(-6,6)",
        "uint8/minmax",
        "uint8/minmax",
    ]


def test_an_lstm_continues_a_sequence_from_a_state_that_is_an_input():
    def forward(self, x, h, c):
        outputs, (h, c) = self.lstm(x, (h, c))
        return outputs, h, c

    net, x, zeros = model(forward, lstm=nn.LSTM(3, 4)), random(8, 6, 3), np.zeros((8, 4))
    inputs = x, zeros, zeros
    q = mq.calibrate(mq.quantize(net, example=inputs, state={"input_1": "output_1", "input_2": "output_2"}), inputs)
    _, h, c = mq.predict(q, (x[:, :3], zeros, zeros))
    np.testing.assert_array_equal(mq.predict(q, (x[:, 3:], h, c))[0], mq.predict(q, inputs)[0][:, 3:])
    with pytest.warns(mq.AccuracyWarning, match="'input_[12]' was all zeros"):
        mq.calibrate(mq.quantize(net, example=inputs), inputs)
    with refused(TypeError, "forward(x, h, c)"):
        mq.quantize(net, example=(x, (zeros, zeros)))


@pytest.mark.parametrize(("target", "suffix"), [(None, None), ("onnxruntime", "onnx"), ("c", "c")])
def test_a_gru_with_a_second_bias_gains_from_16_bit_weights(target, suffix):
    net, x = model(lambda self, x: self.gru(x)[0], gru=nn.GRU(8, 16)), random(16, 6, 8)
    net = with_state(net, {"gru.bias_hh": 0.5})
    q = calibrated(net, x, mq.Config("int16/channel", "uint16", target=target))
    np.testing.assert_allclose(mq.convert(q)(x), mq.predict(net, x), atol=2e-3)
    if suffix:
        assert mq.export(q, f"gru.{suffix}", check=x).max_lsb == 0


@pytest.mark.parametrize("target", [None, "c"])
def test_a_16_bit_gru_that_mostly_keeps_its_state_does_not_drift(target):
    net, x = model(lambda self, x: self.gru(x)[0], gru=nn.GRU(4, 8)), random(4, 200, 4)
    net = with_state(net, {"gru.bias_ih": np.r_[np.repeat([0, 10], 8), np.linspace(-1, 1, 8)]})
    expected = mq.predict(net, x)
    q = calibrated(net, x, mq.Config("int16/channel", "int16", target=target))
    mq.freeze(q)
    integers, simulated = mq.convert(q)(x), mq.to_numpy(q.train()(x))
    assert np.linalg.norm(integers - expected) < 1.1 * np.linalg.norm(simulated - expected)
