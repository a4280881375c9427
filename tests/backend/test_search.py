"""`mq.search`, and `Config.save`, which keeps its choice."""

from pathlib import Path

import numpy as np
import pytest
from helpers import assert_same_state, model, random, refused, rows, with_state
from hypothesis import given
from hypothesis import strategies as st
from refining import decibels, quietly

import multiquant as mq
from multiquant import nn
from multiquant.config.config import as_data
from multiquant.refining.samples import one_in

X, TEST = random(256, 16), random(256, 16, seed=1)
on_numpy = pytest.mark.only("numpy")


def size(*bits):
    """Of `two_branches`: each layer has 128 weights, 8 scales and 8 biases."""
    return sum(128 * each // 8 + 8 * 4 + 8 * 4 for each in bits)


def two_branches(loud="loud", quiet="quiet"):
    """An error in the first layer counts 16 times as much, which is worth 4 bits."""
    layers = {
        name: with_state(nn.Linear(16, 8), {"weight": random(16, 8, seed=i)}) for i, name in enumerate((loud, quiet))
    }
    return model(lambda self, x: getattr(self, loud)(x) + getattr(self, quiet)(x) / 16, **layers)


def chosen(found):
    return next(row for row in found.rows if row["chosen"])


def test_bits_go_where_errors_count_most():
    net = two_branches()
    state, found = mq.state_dict(net), mq.search(net, X, mq.Config(activations="float"), max_bytes=size(5, 5) + 15)
    assert chosen(found)["bits"] == {"loud": 7, "quiet": 3}
    assert found.bytes == size(7, 3) and rows(found.model)["quiet"]["weights"] == "int3/channel/full"
    measured = decibels(mq.predict(net, TEST), mq.predict(found.model, TEST))
    assert chosen(found)["sqnr_db"] == pytest.approx(chosen(found)["estimated_sqnr_db"], abs=1.5)
    uniform = mq.refine(mq.quantize(net, mq.Config("int5/channel/full", "float"), example=X), X)
    assert measured > decibels(mq.predict(net, TEST), mq.predict(uniform, TEST)) + 5
    assert_same_state(mq.state_dict(net), state)


@on_numpy
def test_the_saved_config_gives_the_same_model():
    net, config = two_branches("a[0]", "b"), mq.Config("uint8/group8", overrides={"b": {"activations": "uint12"}})
    found = mq.search(net, X, config, max_bytes=330)
    found.config.save("found.toml")
    again = mq.refine(mq.quantize(net, mq.Config.load("found.toml"), example=X[:1]), X)
    assert_same_state(mq.state_dict(again), mq.state_dict(found.model))
    assert rows(again)["b"]["activations"] == "uint12"
    assert sum(row["bytes"] for row in rows(again).values()) + 2 * 8 * 4 == found.bytes <= 330


@on_numpy
def test_weights_that_an_override_sets_stay():
    found = quietly(
        mq.search, two_branches(), X, mq.Config(overrides={"q*": {"weights": "int8/channel"}}), max_bytes=size(4, 8)
    )
    assert chosen(found)["bits"] == {"loud": 4} and rows(found.model)["quiet"]["weights"] == "int8/channel"


@on_numpy
def test_a_shared_layer_and_an_lstm_each_get_one_width():
    net = model(lambda self, x: self.cell(self.cell(self.lstm(x)[0])), lstm=nn.LSTM(4, 8), cell=nn.Linear(8, 8))
    found = mq.search(net, X.reshape(-1, 4, 4)[:32], max_bytes=760)
    table = rows(found.model)
    assert list(chosen(found)["bits"]) == ["lstm", "cell"] and table["cell"]["weights"] == table["cell_1"]["weights"]
    bits = chosen(found)["bits"]
    assert found.bytes == 384 * bits["lstm"] // 8 + 3 * 32 * 4 + 64 * bits["cell"] // 8 + 2 * 8 * 4 <= 760


@on_numpy
@pytest.mark.parametrize("limit", ["max_drop", "max_changed"])
def test_a_limit_on_accuracy_holds_on_the_samples_that_were_not_refined_on(limit):
    net = two_branches()
    labels = mq.predict(net, X).argmax(1)
    found = mq.search(net, X, **{limit: 0.05}, labels=labels if limit == "max_drop" else None)
    unseen = ~one_in(2, len(X))
    wrong = np.mean(mq.predict(found.model, X[unseen]).argmax(1) != labels[unseen])
    assert wrong == pytest.approx(chosen(found)[limit.removeprefix("max_")]) and wrong <= 0.05
    smaller = [row for row in found.rows if row["changed"] is not None and row["bytes"] < found.bytes]
    assert smaller and all(row["changed"] > 0.05 for row in smaller) and found.bytes < size(8, 8)
    assert "of the predictions change" in str(found)


@on_numpy
def test_the_page_has_the_curve_and_the_layers_as_text():
    found = mq.search(two_branches("<b>x"), X, max_bytes=size(5, 5))
    with refused(ValueError, "result.model"):
        found.save("model.safetensors")
    with refused(TypeError, "model attribute"):
        mq.save(found, "model.safetensors")
    found.save("page.html")
    page = Path("page.html").read_text()
    assert "&lt;b&gt;x" in page and "<b>x" not in page and page.count("<circle") > len(found.rows)
    assert [row["bytes"] for row in found.rows] == sorted(row["bytes"] for row in found.rows)
    assert (found.rows[0]["bytes"], found.rows[-1]["bytes"]) == (size(2, 2), size(8, 8))


@on_numpy
@pytest.mark.parametrize(
    ("arguments", "phrases"),
    [
        ({}, ["max_bytes, max_drop or max_changed"]),
        ({"max_bytes": 100}, [f"smallest possible size is {size(2, 2)} bytes"]),
        ({"max_drop": 0.01}, ["labels="]),
        ({"max_drop": 2, "labels": np.zeros(256)}, ["pass 0.02"]),
        ({"max_drop": 0.01, "labels": np.zeros(9)}, ["unequal lengths"]),
        ({"max_drop": 0.01, "labels": np.full(256, 8)}, ["8 classes"]),
        ({"max_drop": 0.01, "labels": np.zeros((256, 8))}, ["one-hot"]),
        ({"max_bytes": 999, "labels": np.zeros(256)}, ["no effect"]),
        ({"max_bytes": size(2, 2), "max_changed": 0}, ["No choice of bits", "a larger max_bytes"]),
        ({"max_bytes": 999, "config": mq.Config("binary")}, ["intN or uintN"]),
        ({"max_bytes": 999, "config": mq.Config(overrides={"*": {"weights": "int4"}})}, ["no layer"]),
    ],
)
def test_what_cannot_be_done_is_explained(arguments, phrases):
    with refused(ValueError, *phrases):
        mq.search(two_branches(), X, **arguments)


@on_numpy
def test_a_weight_that_cannot_be_packed_gets_a_warning():
    net = model(lambda self, x: self.a(x) * self.a.weight[0], a=nn.Linear(16, 8))
    with pytest.warns(UserWarning, match="'a', but a packed file keeps"):
        mq.search(net, X, max_bytes=999)


@on_numpy
def test_the_class_axis_is_never_guessed_and_few_samples_get_a_warning():
    net, x = nn.Sequential(nn.Linear(4, 3)), X.reshape(-1, 4, 4)[:40]
    with refused(ValueError, "axis 1 or the last"):
        mq.search(net, x, max_changed=0.1)
    with pytest.warns(UserWarning, match="only 20 samples"):
        mq.search(net, x, max_changed=0.04, labels=mq.predict(net, x).argmax(-1))


SETTINGS = st.fixed_dictionaries(
    {}, optional={"weights": st.just("int4/fixed(-1,0.5)"), "delay": st.integers(0, 2**62)}
)
PATTERNS = st.one_of(
    st.sampled_from(["0", "no", "null", "a.b", "*", "[[]0]", "x: #", '"', "é", "{"]), st.text("ab.'\\*", min_size=1)
)


@on_numpy
@pytest.mark.parametrize("suffix", ["toml", "json", "YAML"])
@given(st.dictionaries(PATTERNS, SETTINGS | st.just("float")), st.none() | st.integers(0, 9))
def test_a_saved_config_loads_with_its_overrides_in_order(suffix, overrides, freeze):
    config = mq.Config("ternary/channel", "float", delay=3, freeze_bn_delay=freeze, overrides=overrides)
    config.save(f"config.{suffix}")
    assert as_data(mq.Config.load(f"config.{suffix}")) == as_data(config)


@on_numpy
def test_a_config_that_a_file_cannot_hold_is_refused():
    for config, name, phrase in [
        (mq.Config(overrides={"a": {"weights": nn.ReLU()}}), "a.toml", "custom quantizer"),
        (mq.Config(overrides={" a": "float"}), "a.json", "spaces"),
        (mq.Config(), "a.pbtxt", ".toml"),
    ]:
        with refused(ValueError, phrase):
            config.save(name)
        assert not Path(name).exists()
