"""The C kernels give the integer program's bits, under the sanitizers and on emulated Cortex-M cores."""

import functools
import itertools
from pathlib import Path

import numpy as np
import pytest
from c_builds import assert_exact, emulator, needs, written
from helpers import calibrated, random, with_state
from hypothesis import given, settings
from hypothesis import strategies as st
from odd_graphs import odd_graph

import multiquant as mq
from multiquant import nn, ops
from multiquant._base import trees
from multiquant.conformance import graphs
from multiquant.integer.ops import KERNELS
from multiquant.targets.c.network import RULES
from multiquant.targets.memory_plan import Buffer, offsets_for

pytestmark = [pytest.mark.only("numpy"), pytest.mark.filterwarnings("ignore::UserWarning")]
PLACES = ["gcc", "clang", "M0+ -O2", "M4 -O2", "M55 -O2"]
LAYER_SPECS = [f"int{bits}/channel" for bits in range(2, 9)]
LAYER_SPECS += ["int8", "int4/full", "int8/pow2", "binary", "ternary/channel", "dorefa3", "uint4/channel", "int12"]


def side_by_side(parts):
    """Several (model, inputs) as one, since most of a build's time is the same for any model."""
    ends = list(itertools.accumulate((len(inputs) for _, inputs in parts), initial=0))

    def forward(*given):
        pairs = zip(given[ends[-1] :], itertools.pairwise(ends), strict=True)
        return trees.leaves([model(*given[start:stop]) for model, (start, stop) in pairs])

    return graphs.Lambda(forward, *(model for model, _ in parts)), tuple(x for _, inputs in parts for x in inputs)


def made(recipe, g):
    model, shapes = recipe(g)
    with_state(model, {name: graphs._state(g, name, x.shape) for name, x in mq.state_dict(model).items()})
    return model, graphs._inputs(g, model, shapes, 4)


@functools.cache
def all_operations(weights, activations):
    g = np.random.default_rng(len(weights))
    net, inputs = side_by_side([made(recipe, g) for recipe in graphs.OPERATIONS.values()])
    narrower = tuple(x * np.float32(0.9) if x.dtype.kind == "f" else x for x in inputs)
    return calibrated(net, narrower, mq.Config(weights, activations, target="c")), inputs


def test_each_kind_of_step_has_a_rule_and_a_recipe():
    kinds = {x.op for x in mq.convert(all_operations("int8/channel", "uint8")[0]).steps}
    assert RULES.keys() | {"positions", "reshape_along"} == KERNELS.keys()  # fixed sizes need neither
    assert RULES.keys() <= kinds


@pytest.mark.parametrize("where", [*PLACES, "g++ -x c++ -std=c++11", "clang++ -x c++ -std=c++20"])
def test_each_operation(where):
    assert_exact(*all_operations("int8/channel", "uint8"), where)


@pytest.mark.slow
@pytest.mark.parametrize("where", PLACES)
@pytest.mark.parametrize("specs", [("int4/pow2", "int4/pow2"), ("uint8/channel", "uint12")])
def test_each_operation_at_other_widths(specs, where):
    assert_exact(*all_operations(*specs), where)


@pytest.mark.slow
def test_each_operation_compiles_alone_without_warnings():
    needs("clang")
    for index, recipe in enumerate(graphs.OPERATIONS.values()):
        written(graphs.quantized(recipe, 0, samples=1)[0], f"net{index}.c")
    files = [f"net{index}.c" for index in range(len(graphs.OPERATIONS))]
    emulator.call("clang", "-std=c99", *emulator.WARNINGS, "-fsyntax-only", *files, folder=".")
    emulator.call("gcc", "-std=c99", *emulator.WARNINGS, "-c", *files, folder=".")


def layer_chain(g):
    """Each fast kernel, with depths and counts of pixels and channels that leave each remainder."""
    first, wide, odd = int(g.integers(1, 6)), 4 * int(g.integers(1, 6)), 2 * int(g.integers(1, 9))
    window = {"stride": graphs._pair(g, 1, 2), "padding": "same"}
    layers = [
        nn.Conv2d(first, wide, graphs._pair(g, 1, 3), **window),
        nn.Conv2d(wide, wide, graphs._pair(g, 1, 4), padding=[(2, 3), (3, 1)], dilation=2, groups=wide),
        nn.ReLU(),
        nn.Conv2d(wide, odd, 1),
        nn.Conv2d(odd, 16, 2, groups=2, **window),
        graphs.Lambda(lambda x, fc, last: (x, last(fc(x[:, 0, 0]))), nn.Linear(16, odd + 1), nn.Linear(odd + 1, 5)),
    ]
    return nn.Sequential(*layers), [(*graphs._pair(g, 7, 11), first)]


@functools.cache
def all_widths(seed):
    g = np.random.default_rng(seed)
    net, inputs = side_by_side([made(layer_chain, g) for _ in LAYER_SPECS])
    activations = ["uint8", "int8", "uint4", "int8/pow2", "uint2", "uint8", "uint8"]
    overrides = {
        f"parts.{index}": {
            "weights": spec,
            "activations": "int8/pow2" if "pow2" in spec else str(g.choice(activations)),
        }
        for index, spec in enumerate(LAYER_SPECS)
    }
    return calibrated(net, inputs, mq.Config(overrides=overrides, target="c")), inputs


@pytest.mark.parametrize("where", [*PLACES, "M0+ -O0", "M4 -O0", "M55 -O0", "M4 -Os", "M55 -O3"])
def test_layers_at_each_width(where):
    assert_exact(*all_widths(int("-O2" in where)), where)


@pytest.mark.parametrize("where", PLACES)
def test_exact_halves_go_to_the_even_code(where):
    x = np.float32(np.arange(-128, 128).reshape(1, 8, 8, 4) / 128)
    fixed = {"activations": "int8/full/fixed(-4,3.96875)"}
    layers = nn.Conv2d(4, 4, 1, groups=4, bias=False), nn.Conv2d(4, 4, 1, bias=False)
    net = graphs.Lambda(lambda x, a, b: (a(x), b(x), x + x), *layers)
    with_state(net, {"parts.0.weight": 1.0, "parts.1.weight": np.eye(4).reshape(1, 1, 4, 4)})
    config = mq.Config("int8/pow2", "int8/full/fixed(-1,0.9921875)", overrides={"parts.*": fixed, "add": fixed})
    q = calibrated(net, x, config)
    np.testing.assert_array_equal(mq.predict(q, x)[2], np.rint(x * 64) / 32)
    assert_exact(q, (x,), where)


def test_binary_activations():
    net = nn.Sequential(nn.Conv2d(2, 9, 3), nn.BatchNorm(9), nn.MaxPool2d(2), nn.Flatten(), nn.Linear(36, 3))
    assert_exact(calibrated(net, x := random(6, 6, 6, 2), mq.Config("binary", "binary")), (x,), "gcc")


@pytest.mark.slow
@pytest.mark.parametrize("where", PLACES)
def test_odd_graphs(where):
    for seed in range(PLACES.index(where), 25, len(PLACES)):
        graph = odd_graph(seed)
        assert_exact(graph.model, graph.inputs, where)


@pytest.mark.parametrize("activations", ["int16", "uint16"])
def test_16_bit_activations(activations):
    assert_exact(*graphs.quantized(graphs.mixture, 0, mq.Config(activations=activations), 2), "gcc")


@pytest.mark.parametrize("where", PLACES)
def test_whole_nets(where):
    assert_exact(*graphs.quantized(graphs.net, PLACES.index(where)), where)


def test_a_long_resize_and_results_wider_than_their_inputs_and_a_sum_with_huge_factors():
    def forward(long, x, y, a, b):
        return ops.resize(long, (1, 48000)), ops.softmax(x, 1), ops.softmax(y), a - b

    a = np.float32(np.arange(-8, 8)[None] * 2**17)
    inputs = (random(1, 1, 24000, 1), random(1, 5, 40), random(1, 5, 40), a, a - np.float32(2**17 * (a > 0)))
    coarse, fine = "int8/fixed(-16646144,16646144)", "int8/fixed(-0.5,0.5)"
    specs = {"softmax*": "uint16", "input_[34]": coarse, "subtract": fine}
    config = mq.Config(overrides={name: {"activations": spec} for name, spec in specs.items()})
    assert_exact(calibrated(graphs.Lambda(forward), inputs, config), inputs, "gcc")


@pytest.mark.parametrize(("core", "instruction"), [("cortex-m4", "smlad"), ("cortex-m55 -mfloat-abi=hard", "vmlava")])
def test_clang_takes_the_tuned_kernels(core, instruction):
    needs("clang", emulator.TOOLS[0])
    written(all_widths(0)[0])
    found = emulator.call(emulator.TOOLS[0], "-print-file-name=libc.a", folder=".").strip()
    flags = f"--target=arm-none-eabi -mcpu={core} -isystem {found.removesuffix('lib/libc.a')}include -O1 -S net.c"
    emulator.call("clang", *emulator.WARNINGS, *flags.split(), folder=".")
    assert instruction in Path("net.s").read_text()


@settings(max_examples=30)
@given(st.lists(st.tuples(st.integers(1, 500), st.integers(0, 500), st.integers(1, 3)), min_size=2, max_size=12))
def test_a_result_overlaps_only_its_own_input_and_keeps_its_lead(items):
    buffers = [Buffer(size, time, time + life) for time, (size, _, life) in enumerate(items)]
    leads = {(index + life, index): lead for index, (_, lead, life) in enumerate(items) if index + life < len(items)}
    offsets = offsets_for(buffers, leads)
    for (i, early), (j, late) in itertools.combinations(enumerate(buffers), 2):
        below = min(late.size, leads.get((j, i), late.size))
        assert early.last < late.first or offsets[j] + below <= offsets[i] or offsets[i] + early.size <= offsets[j]
