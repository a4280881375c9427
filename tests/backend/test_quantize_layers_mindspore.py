import copy

import numpy as np
import pytest
from helpers import random, rows
from native_layers import attention_by_hand, check_layer, framework, grouped_transposed, matrix

import multiquant as mq

pytestmark = pytest.mark.only("mindspore")
DYNAMIC = mq.Config("int4/channel/last", "int4/token/dynamic")


@pytest.fixture
def ms():
    framework().set_seed(0)
    return framework()


@pytest.mark.parametrize(
    ("name", "arguments", "options", "shape", "weights", "inputs"),
    [
        ("Dense", (3, 2), {}, (2, 4, 3), {"weight": matrix(1, 0)}, matrix()),
        ("Linear", (3, 2), {}, (2, 4, 3), {"weight": matrix(1, 0)}, matrix()),
        ("Conv1d", (3, 2, 2), {}, (2, 3, 5), {"weight": matrix(2, 3, 1, 0)}, matrix(0, 2, 1)),
        ("Conv2d", (6, 4, 2), {"group": 2}, (2, 6, 3, 4), {"weight": matrix(2, 3, 1, 0)}, matrix(0, 2, 3, 1)),
        ("Conv3d", (3, 2, 2), {}, (1, 3, 2, 3, 4), {"weight": matrix(2, 3, 4, 1, 0)}, matrix(0, 2, 3, 4, 1)),
        ("Conv2dTranspose", (6, 4, 2), {"group": 2}, (2, 6, 3, 4), {"weight": grouped_transposed}, matrix(0, 2, 3, 1)),
        ("Embedding", (5, 3, False, "uniform"), {}, None, {"embedding_table": matrix()}, None),
        ("Embedding", (5, 3, True, "uniform"), {}, None, {"embedding_table": matrix()}, None),
    ],
)
def test_each_kind_of_layer_computes_with_rounded_weights_and_inputs(
    ms, name, arguments, options, shape, weights, inputs
):
    x = np.array([[0, 3], [4, 1]]) if shape is None else random(*shape)
    check_layer(getattr(ms.nn, name)(*arguments, **options), x, weights, inputs)


@pytest.mark.parametrize("width", [4, 3])
def test_attention_rounds_the_operands_of_each_projection(ms, width):
    layer = ms.nn.MultiheadAttention(4, 2, kdim=width, vdim=width, batch_first=True)
    query, memory = random(2, 3, 4), random(2, 5, width, seed=1)
    got = mq.predict(mq.quantize_layers(layer, DYNAMIC), (query, memory, memory))[0]
    np.testing.assert_allclose(got, attention_by_hand(mq.state_dict(layer), query, memory, 2), atol=1e-5)


def test_a_transformer_that_stays_float_computes_the_same(ms):
    layer, x = ms.nn.TransformerEncoderLayer(4, 2, 8), random(3, 2, 4)
    q = mq.quantize_layers(layer, mq.Config("float", "float"))
    np.testing.assert_allclose(mq.predict(q, x), mq.predict(layer, x), atol=1e-6)


def test_what_stays_float_is_explained(ms):
    class Own(ms.nn.Dense):
        def construct(self, x):
            return x @ self.weight

    found = rows(mq.quantize_layers(ms.nn.SequentialCell(Own(2, 2), ms.nn.Conv3d(2, 2, 1, group=2))))
    assert [(row["weights"], row["note"]) for row in found.values()] == [
        ("float", "has its own construct"),
        ("float", "MindSpore runs it group by group"),
    ]


def test_a_model_trains_in_a_mindspore_loop_and_survives_its_checkpoint(ms):
    layers = ms.nn.SequentialCell(ms.nn.Dense(4, 8), ms.nn.ReLU(), ms.nn.Dense(8, 1))
    config, x = mq.Config("int4/channel", "uint4"), mq.tensor(random(32, 4))
    q = copy.deepcopy(mq.quantize_layers(layers, config)).set_train()
    assert [item.name for item in q.get_parameters()] == [name for name, _ in q.parameters_and_names()]
    optimizer, losses = ms.nn.SGD(q.trainable_params(), 0.1), []
    for _ in range(15):
        loss, grads = ms.value_and_grad(lambda: (q(x) - x[:, :1]).square().mean(), None, optimizer.parameters)()
        optimizer(grads)
        losses.append(float(loss))
    assert losses[-1] < losses[0] / 2
    ms.save_checkpoint(q, "net.ckpt")
    ms.load_checkpoint("net.ckpt", fresh := mq.quantize_layers(layers, config))
    np.testing.assert_array_equal(mq.predict(fresh, x), mq.predict(q, x))


@pytest.mark.compiles
def test_a_compiled_model_gives_the_eager_outputs_and_ranges(ms):
    layers = ms.nn.SequentialCell(ms.nn.Dense(4, 2)).set_train()
    q = mq.quantize_layers(layers, mq.Config("int3/channel/last", "uint8/last"))
    twin, x = copy.deepcopy(q), mq.tensor(random(3, 4))

    def run(x):
        return q(x)

    np.testing.assert_allclose(mq.to_numpy(ms.jit(run)(x)), mq.to_numpy(twin(x)), atol=1e-6)
    assert q[0].input_quant.range == twin[0].input_quant.range
