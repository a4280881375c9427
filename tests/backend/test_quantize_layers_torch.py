import copy
import pickle

import numpy as np
import pytest
from helpers import assert_same_state, random, refused, rows
from native_layers import attention_by_hand, check_layer, framework, grouped_transposed, matrix, rounded

import multiquant as mq

pytestmark = pytest.mark.only("torch")
DYNAMIC = mq.Config("int4/channel/last", "int4/token/dynamic")


@pytest.fixture
def torch():
    framework().manual_seed(0)
    return framework()


@pytest.mark.parametrize(
    ("name", "arguments", "shape", "weight", "inputs"),
    [
        ("Conv1d", (3, 2, 2), (2, 3, 5), matrix(2, 1, 0), matrix(0, 2, 1)),
        ("Conv2d", (6, 4, 2, 1, 1, 1, 2), (2, 6, 3, 4), matrix(2, 3, 1, 0), matrix(0, 2, 3, 1)),
        ("Conv2d", (3, 4, 2), (3, 4, 5), matrix(2, 3, 1, 0), matrix(1, 2, 0)),  # without a batch axis
        ("Conv3d", (3, 2, 2), (1, 3, 2, 3, 4), matrix(2, 3, 4, 1, 0), matrix(0, 2, 3, 4, 1)),
        ("ConvTranspose2d", (6, 4, 2, 2, 0, 0, 2), (2, 6, 3, 4), grouped_transposed, matrix(0, 2, 3, 1)),
        ("Embedding", (5, 3), None, matrix(), None),
        ("EmbeddingBag", (5, 3), None, matrix(), None),
    ],
)
def test_each_kind_of_layer_computes_with_rounded_weights_and_inputs(torch, name, arguments, shape, weight, inputs):
    x = np.array([[0, 3], [4, 1]]) if shape is None else random(*shape)
    check_layer(getattr(torch.nn, name)(*arguments), x, {"weight": weight}, inputs)


@pytest.mark.parametrize("width", [4, 3])
def test_attention_rounds_the_operands_of_each_projection(torch, width):
    layer = torch.nn.MultiheadAttention(4, 2, kdim=width, vdim=width, batch_first=True)
    query, memory = random(2, 3, 4), random(2, 5, width, seed=1)
    got = mq.predict(mq.quantize_layers(layer, DYNAMIC), {"query": query, "key": memory, "value": memory})[0]
    np.testing.assert_allclose(got, attention_by_hand(mq.state_dict(layer), query, memory, 2), atol=1e-5)


@pytest.mark.parametrize("activations", ["float", "int4/token/dynamic"])
def test_no_fast_path_bypasses_the_quantizers(torch, activations):
    encoder = torch.nn.TransformerEncoder(torch.nn.TransformerEncoderLayer(4, 2, 8, 0.0, batch_first=True), 2)
    q = mq.quantize_layers(encoder, mq.Config("int3/channel/last", activations))
    x, padding = mq.tensor(random(2, 3, 4)), torch.tensor([[False, False, True], [False] * 3])
    slow = q(x, src_key_padding_mask=padding)  # training mode has no fast path
    with torch.no_grad():
        torch.testing.assert_close(q.eval()(x, src_key_padding_mask=padding), slow)
    assert (slow - encoder(x, src_key_padding_mask=padding)).abs().max() > 0.01
    assert encoder.use_nested_tensor


def test_a_convolutions_result_keeps_its_memory_format(torch):
    for channels in (1, 3):
        q = mq.quantize_layers(torch.nn.Conv2d(channels, 4, 1), DYNAMIC)
        assert q(torch.randn(2, channels, 5, 5)).is_contiguous()


@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float64"])
def test_the_dtype_stays(torch, dtype):
    layer, x = torch.nn.Linear(4, 2).to(getattr(torch, dtype)), random(8, 4)
    q = mq.calibrate(mq.quantize_layers(layer), x)
    assert q.weight.dtype == q(mq.tensor(x, dtype)).dtype == layer.weight.dtype
    assert q.input_quant.max.dtype == torch.float32
    np.testing.assert_allclose(mq.predict(q, x), mq.predict(layer, x), atol=0.05)
    mq.save(q, "layer.safetensors")
    np.testing.assert_array_equal(mq.predict(mq.load("layer.safetensors", into=copy.deepcopy(q)), x), mq.predict(q, x))


def test_computed_weights_are_quantized(torch):
    from torch.nn.utils import parametrizations, prune

    x = random(3, 4)
    pruned = prune.l1_unstructured(torch.nn.Linear(4, 2, bias=False), "weight", 0.25)
    for layer in (parametrizations.weight_norm(torch.nn.Linear(4, 2, bias=False)), pruned):
        expected = rounded(x, 7, 1) @ rounded(mq.to_numpy(layer.weight).T, 7, 0)
        np.testing.assert_allclose(mq.predict(mq.quantize_layers(layer, DYNAMIC), x), expected, atol=1e-6)


def test_a_subclass_keeps_its_forward(torch):
    class Counting(torch.nn.Linear):
        calls = 0

        def forward(self, features, factor=1.0):
            self.calls += 1
            return super().forward(features) * factor

    q, x = mq.quantize_layers(Counting(4, 2, bias=False), DYNAMIC), random(3, 4)
    expected = 2 * rounded(x, 7, 1) @ rounded(mq.to_numpy(q.weight).T, 7, 0)
    np.testing.assert_allclose(mq.to_numpy(q(factor=2.0, features=mq.tensor(x))), expected, atol=1e-6)
    assert q.calls == 1


def test_what_stays_float_is_explained(torch):
    patched = torch.nn.Linear(2, 2)
    patched.forward = torch.relu
    parts = {"sparse": torch.nn.Embedding(3, 2, sparse=True), "patched": patched, "gru": torch.nn.GRU(2, 2)}
    found = rows(mq.quantize_layers(torch.nn.ModuleDict(parts)))
    assert {name: (row["weights"], row["note"]) for name, row in found.items()} == {
        "sparse": ("float", "has sparse gradients"),
        "patched": ("float", "other code has replaced its forward"),
        "gru": ("float", "no dense, convolution or embedding layer"),
    }
    with refused(ValueError, "LazyLinear at '0'", "Call the model once"):
        mq.quantize_layers(torch.nn.Sequential(torch.nn.LazyLinear(2)))


def test_a_model_trains_in_a_torch_loop_and_survives_state_dict_and_pickle(torch):
    layers = torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.ReLU(), torch.nn.Linear(8, 1))
    config, x = mq.Config("int4/channel", "uint4"), mq.tensor(random(32, 4))
    q = mq.quantize_layers(layers, config)
    optimizer, step, losses = torch.optim.Adam(q.parameters(), 0.01), q[0].weight_quant.scale, []
    for _ in range(40):
        optimizer.zero_grad()
        losses.append((q(x) - x[:, :1]).square().mean())
        losses[-1].backward()
        optimizer.step()
    assert losses[-1] < losses[0] / 2
    assert (q[0].weight_quant.scale != step).any()
    fresh = mq.quantize_layers(layers, config)
    fresh.load_state_dict(q.state_dict())
    for twin in (fresh, pickle.loads(pickle.dumps(q))):
        np.testing.assert_array_equal(mq.predict(twin, x), mq.predict(q, x))


@pytest.mark.compiles
def test_a_model_compiles_as_one_graph(torch):
    q = mq.quantize_layers(torch.nn.Sequential(torch.nn.Conv1d(2, 3, 1), torch.nn.Linear(4, 2)))
    twin, x = copy.deepcopy(q), mq.tensor(random(3, 2, 4))
    torch.testing.assert_close(torch.compile(q, fullgraph=True, backend="eager")(x), twin(x))
    assert_same_state(mq.state_dict(q), mq.state_dict(twin))
