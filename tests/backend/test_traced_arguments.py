"""An importer's rule translates each of its arguments, or else refuses the operation."""

import ast

import numpy as np
import pytest
from helpers import ROOT, assert_same_state, calibrated, from_file, native, random, refused
from native_layers import framework, subclassed

import multiquant as mq
from multiquant import nn
from multiquant.backend_api import selection
from multiquant.frontends.native import arguments, layers
from multiquant.frontends.native.recorder import Missing
from multiquant.frontends.tracer import quantizer_info

host, on_torch = pytest.mark.only("numpy"), pytest.mark.only("torch")
RULE_FILES = [
    *sorted(ROOT.glob("backends/*/importer_[rl]*.py")),
    *(ROOT / f"multiquant/frontends/native/{name}.py" for name in ("elementwise", "layers", "shapes")),
]


def ignored_arguments(tree):
    """Each argument that its function never reads, and each *args or **kwargs that it reads only in part."""
    for function in (node for node in ast.walk(tree) if isinstance(node, (ast.FunctionDef, ast.Lambda))):
        nodes, given = list(ast.walk(function)), function.args
        in_part = {id(node.value) for node in nodes if isinstance(node, ast.Attribute)}
        in_part |= {
            id(node.value)
            for node in nodes
            if isinstance(node, ast.Subscript) and not isinstance(node.slice, ast.Slice)
        }
        reads = [node for node in nodes if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Load)]
        for name in (arg.arg for arg in (*given.posonlyargs, *given.args, *given.kwonlyargs)):
            if not any(node.id == name for node in reads):
                yield name, function.lineno
        for name in (arg.arg for arg in (given.vararg, given.kwarg) if arg):
            if not any(node.id == name and id(node) not in in_part for node in reads):
                yield name, function.lineno


@host
@pytest.mark.parametrize("path", [*RULE_FILES, *sorted(ROOT.glob("backends/*/importer.py"))], ids=lambda x: x.stem)
def test_no_rule_ignores_an_argument(path):
    tree = ast.parse(path.read_text())
    if path.stem == "importer":  # its methods implement the contract, and its functions are rules
        tree.body = [node for node in tree.body if not isinstance(node, ast.ClassDef)]
    assert not list(ignored_arguments(tree))


@host
@pytest.mark.parametrize(
    "source", ["lambda x, rest: x", "lambda x, *rest: x", "lambda *rest: rest[0]", "lambda **rest: rest.get('a')"]
)
def test_that_check_finds_an_ignored_argument(source):
    assert list(ignored_arguments(ast.parse(source))) == [("rest", 1)]


@host
def test_a_changed_attr_must_be_read():
    values = {"axis": 1, "exclusive": True}
    assert arguments.with_attrs(lambda attrs, x: x + attrs["axis"], values, ["axis"])(2) == 3
    with pytest.raises(Missing, match="exclusive=True"):
        arguments.with_attrs(lambda attrs, x: x + attrs["axis"], values, values)(2)


@host
def test_a_layer_rule_gives_way_to_an_option_that_it_does_not_know():
    class Layer:
        def __init__(self, units, gated=False):
            self.units, self.gated = units, gated

    rule = arguments.knowing("units", Layer, lambda session, layer, x: x * layer.units)
    assert rule(None, Layer(3), 2) == 6
    with pytest.raises(Missing):
        rule(None, Layer(3, gated=True), 2)


@pytest.mark.only("torch", "tensorflow", "mindspore")
def test_the_layer_rules_know_all_options_of_this_framework_version():
    assert not {method: rule.unknown for method, rule in selection.part("importer").LAYERS.items() if rule.unknown}


def assert_as_native(function, example, x):
    net = native(function)
    found, expected = mq.predict(mq.trace(net, example), x), mq.to_numpy(function(mq.tensor(x)))
    np.testing.assert_allclose(found, expected, rtol=1e-6, atol=1e-6)


FLAGS, IDS = np.array([[0, 1, 1, 0]]), np.array([[2, 3, 4, -7]])


@on_torch
@pytest.mark.parametrize("function", [lambda x: x & 1, lambda x: x | (x > 0), lambda x: x.clone().bitwise_and_(x)])
def test_bit_operations_on_integers_are_not_taken_for_logic(function):
    with refused(ValueError, "of integers", ".bool()"):
        mq.trace(native(lambda x: function(x).float()), FLAGS)


@on_torch
@pytest.mark.parametrize(
    "function",
    [
        lambda x: ~x,
        lambda x: (x > 2) & (x < 4) | ~(x > 0),
        lambda x: (x > 2).long()[:, None] & (x < 4).long(),
        lambda x: ~((x > 2).long() | (x < 0).long()),
        lambda x: ~framework().zeros_like(x, dtype=bool) & (x > 2),
        lambda x: x.logical_and(x - 2),
        lambda x: x.masked_fill(x > 2, 2.7),
        lambda x: framework().full_like(x, 2.7) + x,
        lambda x: framework().full_like(x, 2.7, dtype=framework().float32) + x,
    ],
)
def test_torch_on_integers_that_the_example_lacks(function):
    assert_as_native(lambda x: function(x).float(), FLAGS, IDS)


@on_torch
@pytest.mark.parametrize(("beta", "threshold"), [(1, 3), (2, 1), (1, 20)])
def test_softplus_is_linear_above_its_threshold(beta, threshold):
    x = np.linspace(-6, 6, 50, dtype=np.float32)[None]
    traced = mq.trace(framework().nn.Softplus(beta, threshold), np.full_like(x, -1))
    expected = np.where(beta * x > threshold, x, np.log1p(np.exp(beta * x)) / beta)
    np.testing.assert_allclose(mq.predict(traced, x), expected, atol=1e-6)


@pytest.mark.only("tensorflow", "mindspore")
def test_bit_operations_have_no_rule():
    with refused(ValueError, "BitwiseAnd"):
        mq.trace(native(lambda x: x & 1), FLAGS)


def refusals():
    """Arguments that change nothing on an example of whole numbers, or on one of zeros and ones."""
    f = framework()
    if mq.backend() == "torch":
        attend = f.nn.functional.scaled_dot_product_attention
        return [
            ("aten.round", lambda x: x.round(decimals=1)),
            ("rounding_mode=floor", lambda x: x.div(1, rounding_mode="floor")),
            ("aten.sum", lambda x: x.sum(1, dtype=f.int64).float()),
            ("aten.addmm", lambda x: f.addmm(f.zeros(4), x, f.eye(4), beta=2)),
            ("hides more", lambda x: attend(*[x[:, None, :, None]] * 3, x[:, None, None] > -1, is_causal=True)),
            ("aten.add", lambda x: f.add(x, x, out=f.empty(x.shape))),
        ]
    if mq.backend() == "tensorflow":
        import tensorflow as tf

        return [
            ("batch_dims other than", lambda x: tf.gather(x[:, None], [[0]] * len(x), axis=2, batch_dims=1)),
            ("Truncate=True", lambda x: tf.raw_ops.Cast(x=x, DstT=tf.float16, Truncate=True)),
            ("ksize=[1, 1, 1, 2]", lambda x: tf.nn.max_pool2d(x[:, None, None], [1, 1, 1, 2], [1, 1, 1, 2], "VALID")),
            ("Mean of integers", lambda x: tf.reduce_mean(tf.cast(x > 0, "int32"), 1)),
        ]
    return [
        ("batch_dims=1", lambda x: f.ops.gather(x, f.Tensor([0] * len(x)), 1, 1)),
        ("of integers", lambda x: f.ops.ReduceMean()((x > 0).astype(f.int32), 1)),
    ]


@pytest.mark.only("torch", "tensorflow", "mindspore")
def test_an_argument_that_a_graph_lacks_is_refused_by_name():
    for phrase, function in refusals():
        with refused(ValueError, phrase):
            mq.trace(native(function), np.array([[0, 1, 1, 0], [1, 1, 1, 1]], np.float32))


def attending():
    import torch

    def forward(self, x, mask):
        h = self.first(x)[:, None]
        return self.last(torch.nn.functional.scaled_dot_product_attention(h, h, h, mask[:, None, None]))

    torch.manual_seed(0)
    return subclassed(forward, first=torch.nn.Linear(4, 4), last=torch.nn.Linear(4, 2, bias=False))


KEYS = np.array([[True, True, False], [False, False, False], [True, True, True]])


@on_torch
def test_attention_gives_zeros_under_a_key_mask_that_is_all_false():
    net, x = attending(), random(3, 3, 4)
    expected = mq.to_numpy(net(mq.tensor(x), mq.tensor(KEYS)))
    assert not expected[1].any()
    np.testing.assert_allclose(mq.predict(mq.trace(net, (x, np.ones_like(KEYS))), (x, KEYS)), expected, atol=1e-6)
    q = calibrated(net, (x, np.ones_like(KEYS)))
    mq.save(q, "net.safetensors")
    assert not mq.predict(mq.load("net.safetensors"), (x, KEYS))[1].any()
    assert not from_file(mq.export(q, "net.onnx").path, x, KEYS)[0][1].any()


@on_torch
def test_a_checkpoint_from_before_that_zeroing_still_loads_into_the_model(monkeypatch):
    inputs = random(3, 3, 4), KEYS[[0, 2, 0]]

    def without_blocks(patch):
        patch.setattr("multiquant.passes.recognizing._MERGES", ())
        patch.setattr("multiquant.passes.blocks.cores", lambda graph: [])

    with monkeypatch.context() as patch:
        without_blocks(patch)
        patch.setattr("multiquant.frontends.native.assemble.REVISION", None)
        patch.setattr(layers, "zeros_where_unseen", lambda y, mask: y)
        older = calibrated(attending(), inputs)
    mq.save(older, "older.safetensors")
    with pytest.warns(UserWarning, match="now has the file's nodes"):
        q = mq.load("older.safetensors", into=mq.quantize(attending(), example=inputs))
    np.testing.assert_array_equal(mq.predict(q, inputs), mq.predict(older, inputs))
    without_blocks(monkeypatch)  # with them, state alone keeps today's placement
    q = mq.quantize(attending(), example=inputs)
    mq.load_state_dict(q, mq.state_dict(older))
    np.testing.assert_array_equal(mq.predict(q, inputs), mq.predict(older, inputs))
    # The zeroing changes nothing in training either.
    for model in (q, older):
        mq.seed(0)
        mq.fit(model, (inputs, random(3, 1, 3, 2)), loss=mq.ops.mse, epochs=2)
    assert_same_state(mq.state_dict(q), mq.state_dict(older))


@host
@pytest.mark.parametrize(
    ("slot", "role"), [("depthwise_quant", "weights"), ("key_weight_quant", "weights"), ("key_quant", "activations")]
)
def test_a_custom_quantizer_has_the_role_of_its_slot(slot, role):
    assert quantizer_info(f"block.{slot}", nn.ReLU()).role == role


@pytest.mark.only("torch")
@pytest.mark.parametrize("mode", ["reflect", "replicate", "circular"])
@pytest.mark.parametrize("widths", [(1, -2), (-1, 2), (-2, -1)])
def test_a_negative_width_crops_in_every_mode_of_padding(mode, widths):
    import torch

    net, x = native(lambda x: torch.nn.functional.pad(x, widths, mode)), random(2, 3, 6)
    np.testing.assert_array_equal(mq.predict(mq.trace(net, example=x), x), mq.predict(net, x))


@pytest.mark.only("tensorflow")
def test_the_older_where_picks_rows():
    import tensorflow as tf

    assert_as_native(lambda x: tf.compat.v1.where(x[:, 0] > 0, x, -2 * x), random(2, 4), random(4, 4, seed=1))
    assert_as_native(lambda x: tf.clip_by_norm(x, 1.5, axes=[1]), random(2, 4), random(8, 4, seed=1))


@pytest.mark.only("torch", "tensorflow", "mindspore")
@pytest.mark.parametrize("causal", [False, True])
def test_a_window_that_hides_nothing_in_the_example_holds_for_a_longer_input(causal):
    def forward(x):
        distance = np.arange(x.shape[1])[:, None] - np.arange(x.shape[1])
        is_hidden = (np.abs(distance) > 16) | (causal & (distance < 0))
        scores = mq.ops.matmul(x, mq.ops.transpose(x, (0, 2, 1))) * 0.1
        return mq.ops.matmul(mq.ops.softmax(mq.ops.where(mq.tensor(is_hidden), -1e9, scores)), x)

    assert_as_native(forward, random(2, 12, 8), random(3, 40, 8, seed=1))
