from pathlib import Path

import pytest
from helpers import ROOT, refused
from hypothesis import given, settings
from hypothesis import strategies as st

import multiquant as mq

OURS = mq.Config(
    "int4/channel",
    "uint4",
    delay=100,
    freeze_bn_delay=2000,
    overrides={"Body.*": {"weights": "int8", "delay": 5}, "0": "float"},
)
THEIRS = mq.Config(
    "uint4/last/narrow",
    "uint8/ema",
    delay=1000,
    freeze_bn_delay=1000,
    overrides={
        "cell/concat": {"activations": "uint8/fixed(-6,6)", "delay": 500000},
        "cell/add": {"activations": "uint6/ema", "delay": 0},
    },
)
FILES = {"config.toml": OURS, "config.json": OURS, "config.yaml": OURS, "pipeline.config": THEIRS}
SAVED_AS = {
    "plain": lambda text: text.encode(),
    "byte-order mark": lambda text: text.encode("utf-8-sig"),
    "UTF-16": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    "UTF-16 without a mark": lambda text: text.encode("utf-16-be"),
    "CR": lambda text: text.replace("\n", "\r").encode(),
    "case": lambda text: text.replace("delay", "Delay").replace("int", "INT").replace("true", "True").encode(),
    "spaces": lambda text: text.replace("\n", " \n\n").replace("int4/", "int4 /\u00a0").encode(),
}


def sample(name):
    return (ROOT / "tests/frozen" / name).read_text()


@pytest.mark.parametrize("form", SAVED_AS)
@pytest.mark.parametrize("name", FILES)
def test_a_config_reads_the_same_however_it_was_saved(name, form):
    Path(name.upper()).write_bytes(SAVED_AS[form](sample(name)))
    config = mq.Config.load(name.upper())
    assert (config, list(config.overrides)) == (FILES[name], list(FILES[name].overrides))


@pytest.mark.parametrize(
    ("name", "text", "phrases"),
    [
        ("a.toml", 'delay = 1\nweigths = "int8"', ["line 2", "'weigths'", "'weights'"]),
        ("a.toml", "delay = 1\ndelay = 2", ["line 2", "twice"]),
        ("a.toml", "delay = 1\nDelay = 2", ["line 2", "twice"]),
        ("a.toml", "delay = true", ["line 1", "whole number"]),
        ("a.toml", '[overrides.body.conv]\nweights = "int8"', ["'conv'", "quotes"]),
        ("a.toml", "a." * 100 + "a = 1", ["nested"]),
        ("a.toml", "", ["no settings"]),
        ("a.json", '{"delay": 1,\n"delay": 2}', ["line 2", "twice"]),
        ("a.json", '{\n// why\n"delay": 1}', ["line 2", "no comments"]),
        ("a.json", '{"overrides": {"a": {"delay": 1},\n"b": {\n"delay": -1}}}', ["line 3", "-1"]),
        ("a.json", "[" * 100_000, ["nested"]),
        ("a.yaml", "delay: 1\n# delay: 3\ndelay: 2", ["line 3", "twice"]),
        ("a.yaml", "\nweights: int8/chanel", ["line 2", "'channel'"]),
        ("a.yaml", "overrides:\n\thead: float", ["line 2", "YAML"]),
        ("a.yaml", "weights: !!python/object/apply:print [x]", ["line 1", "string"]),
        ("a.yaml", "overrides: &a {b: *a}", ["no key 'b'"]),
        ("a.yaml", "- " * 1000, ["nested"]),
        ("a.yaml", "#" * (2**20 + 1), ["1,048,576 bytes"]),
        ("a.pbtxt", "graph_rewriter {\nquantization {\nweight_bit: 4 } }", ["line 3", "'weight_bits'"]),
        ("a.pbtxt", "graph_rewriter { quantization { delay: 1\ndelay: 2 } }", ["line 2", "twice"]),
        ("a.pbtxt", "graph_rewriter { quantization { weight_bits: 32 } }", ["2 to 16", "'32'"]),
        ("a.pbtxt", "graph_rewriter { quantization {\n}", ["line 2", "'}'", "end of the text"]),
        ("a.pbtxt", 'quant_configs { op_name: "a" }', ["quant_op_name", "required"]),
        ("a.pbtxt", "model { ssd {} }", ["no graph_rewriter"]),
        ("a.pbtxt", "graph_rewritter {}", ["'graph_rewriter'"]),
        ("a.pbtxt", "model {" * 1000, ["nested"]),
        ("a.pbtxt", "graph_rewriter { quantization.delay: 5 }", ["'quantization.delay'"]),
        ("a.pbtxt", "train_config {\nquant_configs {} }", ["line 2", "top level"]),
        ("a.toml", "delay = " + "1" * 5000, ["TOML"]),
        ("a.yaml", 'weights: "\\UFFFFFFFF"', ["YAML"]),
        ("a.yaml", "overrides:\n  a: {weights: int4}\nweights: int99", ["line 3"]),
        ("a.json", '"' + '\\"' * 400_000, ["JSON"]),
        ("a.json", "{}", ["no settings"]),
        ("a.ini", "", [".toml"]),
    ],
    ids=lambda value: str(value)[:24],
)
def test_a_bad_file_gets_the_line_and_the_cause(name, text, phrases):
    Path(name).write_text(text)
    with refused(ValueError, repr(name), *phrases):
        mq.Config.load(name)


@pytest.mark.parametrize("name", FILES)
@settings(max_examples=150)
@given(start=st.integers(0, 900), length=st.integers(0, 12), junk=st.text("{}[]<>:,=\"'#-.*&!\\\n 0e\x00é", max_size=4))
def test_a_damaged_file_is_read_or_refused_in_our_words(name, start, length, junk):
    text = sample(name)
    start %= len(text)
    Path(name).write_text(text[:start] + junk + text[start + length :])
    try:
        assert isinstance(mq.Config.load(name), mq.Config)
    except mq.Error as error:
        assert name in str(error)
