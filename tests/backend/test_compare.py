import ast
import html.parser
from pathlib import Path

import numpy as np
import pytest
from helpers import array, assert_same_state, calibrated, model, random, refused, span, with_state

import multiquant as mq
from multiquant import nn
from multiquant.conformance import graphs

host = pytest.mark.only("numpy")


def sqnr(expected, actual):
    return 10 * np.log10(np.sum(expected.astype(float) ** 2) / np.sum((actual - expected.astype(float)) ** 2))


def with_an_outlier(layer):
    """One channel of a layer is 300 times too large, and the next layer makes up for it."""
    net = nn.Sequential(*(part for _ in range(4) for part in (nn.Linear(16, 16), nn.ReLU())), nn.Linear(16, 4))
    state = {name: random(*x.shape, seed=i) / 3 for i, (name, x) in enumerate(mq.state_dict(net).items())}
    state[f"{layer}.bias"][0] = 1
    state[f"{layer}.weight"][:, 0] *= 300
    state[f"{layer}.bias"][0] *= 300
    state[f"{layer + 2}.weight"][0] /= 300
    return with_state(net, state)


@pytest.mark.parametrize(("layer", "weights"), [(2, "int8/channel"), (4, "int8")])
def test_a_planted_outlier_ranks_first_and_its_override_recovers_the_loss(layer, weights):
    net, x = with_an_outlier(layer), random(300, 16, seed=99)
    q = calibrated(net, x, mq.Config(weights))
    before, expected = mq.state_dict(q), mq.predict(net, x)
    report = mq.compare(net, q, x)
    assert report.rows[0]["name"] == str(layer)
    assert report.outputs["output"] == pytest.approx(sqnr(expected, mq.predict(q, x)), abs=0.1)
    assert q.training
    assert_same_state(mq.state_dict(q), before)
    mended = calibrated(net, x, mq.Config(weights, overrides=report.overrides))
    assert sqnr(expected, mq.predict(mended, x)) > report.outputs["output"] + 10  # so 90% of the error's power is gone


def test_the_figures_are_those_of_the_formulas():
    net, x = with_state(nn.Linear(2, 1), {"weight": [[1], [0.3]]}), array([[0.4, 1], [2.3, 0], [5, 1], [1, 1]])
    config = mq.Config("int2/last", "float", overrides={"input": {"activations": "uint2/fixed(0,3)"}})
    rows = {row["name"]: row for row in mq.compare(net, calibrated(net, x, config), [x[:3], x[3:]]).rows}
    rounded, w = array([[0, 1], [2, 0], [3, 1], [1, 1]]), array([1, 0.3])
    assert rows["input"]["sqnr_db"] == pytest.approx(sqnr(x, rounded), abs=1e-4)
    assert rows["input"]["own_sqnr_db"] == pytest.approx(sqnr(x @ w, rounded @ w), abs=1e-4)
    assert (rows["input"]["clipped"], rows["input"]["levels"], rows["input"]["levels_available"]) == (1 / 8, 4, 4)
    assert rows["linear"]["sqnr_db"] == pytest.approx(sqnr(x @ w, rounded[:, 0]), abs=1e-4)
    assert rows["linear"]["own_sqnr_db"] == pytest.approx(sqnr(x @ w, x @ w - 0.3 * rounded[:, 1]), abs=1e-4)
    assert rows["linear"]["clipped"] is None


@pytest.mark.parametrize("activations", ["uint4", "uint8/dynamic"])
def test_every_kind_of_node_is_measured(activations):
    q, inputs = graphs.quantized(graphs.net, 0, mq.Config("int4/channel", activations), samples=2)
    report = mq.compare(None, q, inputs)
    assert {row["name"] for row in report.rows} == {row["name"] for row in mq.summary(q).rows}
    own_figures = [row["own_sqnr_db"] for row in report.rows if row["weights"]]
    assert own_figures and np.isfinite(own_figures).all()
    report.save("report.html")
    assert "nan" not in Path("report.html").read_text()


class Page(html.parser.HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.tags, self.texts, self.attributes = [], [], {}
        self.feed(text)

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.attributes |= attributes

    def handle_data(self, text):
        self.texts.append((self.tags[-1:], text))


@host
def test_names_stay_text_and_the_page_needs_nothing_else():
    names = ["<script>", "[bold]"]
    net = model(lambda self, x: getattr(self, names[1])(getattr(self, names[0])(x)))
    for name in names:
        setattr(net, name, nn.Linear(8, 8))
    x = random(64, 8)
    report = mq.compare(net, calibrated(net, x, mq.Config("int2/channel")), x)
    assert all(name in str(report) for name in names)
    report.save("report.html")
    page = Page(Path("report.html").read_text())
    assert all((["td"], name) in page.texts for name in names)
    assert not {"script", "img", "a"} & set(page.tags)
    assert (page.attributes.get("src"), page.attributes["href"]) == (None, "data:,")
    assert Page(report._repr_html_()).attributes["srcdoc"] == Path("report.html").read_text()

    pasted = next(text for tags, text in page.texts if tags == ["pre"]).removeprefix("overrides=")
    mended = mq.quantize(net, mq.Config("int2/channel", overrides=ast.literal_eval(pasted)), example=x)
    assert [row["weights"] for row in mq.summary(mended).rows[1:]] == ["int8/channel"] * 2


@host
def test_bad_arguments_are_refused_by_name():
    net, x = nn.Linear(2, 3), span(0, 1, 2)
    with refused(TypeError, "second argument", "Linear"):
        mq.compare(calibrated(net, x), net, x)
    with refused(ValueError, "mq.calibrate"):
        mq.compare(net, mq.quantize(net, example=x), x)
    with refused(ValueError, "(64, 4)", "(64, 3)"):
        mq.compare(nn.Linear(2, 4), calibrated(net, x), x)
