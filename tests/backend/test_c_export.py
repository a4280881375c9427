"""`mq.export` to C as users see it: the header, the names, carried state, sizes, and what is refused."""

import dataclasses
import json
import re
from pathlib import Path

import numpy as np
import pytest
from c_builds import assert_exact, cases, emulator, needs, run, stored, written
from helpers import ROOT, calibrated, few_digits, model, random, refused, small_net, with_state

import multiquant as mq
from multiquant import nn, ops
from multiquant.cli import main
from multiquant.conformance import graphs
from multiquant.searching.options import stored_bytes
from multiquant.targets.c.flash import most_other_bytes

host = pytest.mark.only("numpy")


def dense():
    return calibrated(nn.Linear(4, 3), random(8, 4))


def built_and_run(program, *sources, compiler="gcc"):
    needs(compiler)
    Path("main.c").write_text(program)
    emulator.call(compiler, *emulator.WARNINGS, "main.c", *sources, "-o", "main", folder=".")
    return emulator.call("./main", folder=".").split()


def test_a_net_from_this_backend_is_checked_on_the_hosts_compiler():
    x, _ = few_digits(32)
    q = calibrated(small_net(), x, mq.Config("int4/channel", target="c"))
    report = mq.export(q, "net.c", check=1.5 * x, names={"input": "digit"})
    assert (report.target, report.samples, report.identical, report.notes) == ("c", 32, 1, [])
    (port,), (value,) = report.inputs, mq.convert(q).inputs
    assert (port.name, port.shape, port.dtype) == ("digit", (1, 8, 8, 1), "int8")
    assert (port.scale, port.zero_point) == (value.scale, value.zero_point - 128)
    assert f"#define NET_ARENA_BYTES {report.arena_bytes}\n" in Path("net.h").read_text()


@host
def test_the_code_needs_nothing_and_has_no_state_and_only_its_own_kernels():
    needs("gcc", "nm", "size")
    report = written(calibrated(small_net(), few_digits(8)[0]))
    emulator.call("gcc", "-fno-pie", "-fno-stack-protector", "-mgeneral-regs-only", "-c", "net.c", folder=".")
    symbols = [line.split()[-2:] for line in emulator.call("nm", "net.o", folder=".").splitlines()]
    assert {name for kind, name in symbols if kind == "T"} == {"net_input", "net_output", "net_run"}
    assert {name for kind, name in symbols if kind not in "Ttr"} <= {"memcpy", "memset"}
    assert "softmax" not in Path("net.c").read_text()
    constants = int(re.search(r"\.rodata +(\d+)", emulator.call("size", "-A", "net.o", folder="."))[1])
    assert report.flash_bytes <= constants <= report.flash_bytes + 600  # pointers and padding are larger here


@host
@pytest.mark.parametrize(("spec", "bits"), [("binary", 1), ("ternary", 2), ("dorefa3", 3), ("uint5", 5), ("int7", 7)])
def test_weights_take_their_real_width(spec, bits):
    report = written(calibrated(nn.Linear(512, 16), random(8, 512), mq.Config(spec)))
    assert 0 < report.flash_bytes - 1024 * bits < 350


@host
def test_the_arena_overlaps_tensors_and_orders_the_steps():
    chain = nn.Sequential(*(nn.Conv2d(8, 8, 3, padding="same") for _ in range(3)), graphs.Lambda(ops.tanh))
    assert written(calibrated(chain, random(2, 32, 32, 8))).arena_bytes < 1.25 * 32 * 32 * 8

    def wide_branches_first(x, *layers):
        return [ops.mean(y, 1) for y in [layer(x) for layer in layers]]

    net, x = graphs.Lambda(wide_branches_first, *(nn.Linear(1, 64) for _ in range(4))), random(2, 64, 1)
    report = mq.export(calibrated(net, x), "net.c", check=x)
    assert report.identical == 1 and report.arena_bytes < 1.25 * 64 * 64


@host
def test_two_models_link_into_one_program_and_a_self_test_notices_a_change():
    written(dense(), "first.c")
    written(calibrated(nn.Linear(4, 3), random(8, 4), mq.Config("int4")), "second.c")
    program = """
        #include <stdio.h>
        #include "first.h"
        #include "second.h"
        static int8_t arena[FIRST_ARENA_BYTES + SECOND_ARENA_BYTES] __attribute__((aligned(16)));
        int main(void) { printf("%d %d", first_self_test(arena), second_self_test(arena + FIRST_ARENA_BYTES)); }"""
    arguments = ["first.c", "second.c", "-DFIRST_SELF_TEST", "-DSECOND_SELF_TEST"]
    assert built_and_run(program, *arguments) == ["0", "0"]
    Path("second.c").write_text(re.sub(r"BIAS\(-?\d+", "BIAS(999999", Path("second.c").read_text()))
    assert built_and_run(program, *arguments) == ["0", "1"]


def recurrent(x, h, c, lstm):
    outputs, (h, c) = lstm(x, (h, c))
    return outputs, c, h


@host
@pytest.mark.parametrize("activations", ["uint8", "int16"])
def test_carried_state_lives_in_the_arena(activations):
    x, zeros = random(6, 2, 3), np.zeros((1, 4), np.float32)
    samples, state = (x, random(6, 4), random(6, 4, seed=1)), {"input_1": "output_2", "input_2": "output_1"}
    net, config = graphs.Lambda(recurrent, nn.LSTM(3, 4)), mq.Config(activations=activations)
    q = mq.calibrate(mq.quantize(net, config, example=samples, state=state), samples)
    expected, h, c = [], zeros, zeros
    for frame in x:
        y, c, h = mq.predict(q, (frame[None], h, c))
        expected.append(y)
    report = mq.export(q, "net.c", check=samples)
    codes, (port, *_) = run(report, cases(q, samples)[0][:1], "gcc")[0], report.outputs
    np.testing.assert_array_equal((np.float32(codes) - port.zero_point) * np.float32(port.scale), np.vstack(expected))
    assert report.identical == 1 and "void net_reset(void *arena);" in Path("net.h").read_text()


@host
def test_an_output_that_is_the_old_state_keeps_it_and_an_older_files_unclear_state_is_left_to_the_caller():
    x, config = random(5, 3), mq.Config(activations="int8/fixed(-4,4)")
    options = {"example": (x, x), "state": {"input_1": "output_1"}}
    q = mq.quantize(graphs.Lambda(lambda x, old: (old[:, None], x + old)), config, **options)
    (codes, _), _ = cases(q, (x, x))
    before, after = run(written(q), [codes], "gcc")
    np.testing.assert_array_equal(before[:, 0], np.vstack([np.zeros((1, 3)), after[:-1]]))
    np.testing.assert_array_equal(after[:2], np.cumsum(codes, 0)[:2])
    q = mq.quantize(graphs.Lambda(lambda x, old: (ops.roll(new := x + old, 1), new)), config, **options)
    assert "net_reset" in Path(written(q).path).with_suffix(".h").read_text()
    q._graph = dataclasses.replace(q._graph, carried=None)  # earlier releases did not record it
    assert "does not carry the state" in written(q).notes[-1] and "net_reset" not in Path("net.h").read_text()


@host
def test_inputs_beyond_the_models_codes_are_clipped():
    q = calibrated(
        nn.Linear(4, 3), random(8, 4), mq.Config(activations="uint4", overrides={"input": {"activations": "uint4"}})
    )
    program = mq.convert(q)
    expected = stored(program.outputs[0], program.run(np.array([[15, 0, 15, 3]])))
    np.testing.assert_array_equal(run(written(q), [np.array([[127, -128, 0, -125]])], "gcc")[0], expected)


@host
def test_layout_and_shapes_and_no_copy_for_transposes_that_cancel():
    def channels_first(self, x):
        return ops.transpose(self.conv(ops.transpose(x, (0, 2, 3, 1))), (0, 3, 1, 2))

    q = calibrated(model(channels_first, conv=nn.Conv2d(3, 2, 3)), random(4, 3, 6, 5))
    options = {"check": random(4, 3, 7, 9), "shapes": {"input": (2, 3, 7, 9)}}
    assert mq.export(q, "net.c", **options).identical == 1
    report = mq.export(q, "net.c", layout="channels_last", **options)
    assert (report.identical, report.inputs[0].shape, report.outputs[0].shape) == (1, (2, 7, 9, 3), (2, 5, 7, 2))
    assert "copy(" not in Path("net.c").read_text()


@host
@pytest.mark.parametrize(("stem", "prefix"), [("2 Wörter-v1.0", "net_2_worter_v1_0"), ("模型", "net"), ("int", "int")])
def test_names_become_identifiers_and_stay_text_in_comments(stem, prefix):
    hostile = "a */ #error ??/ /* \\"
    net = model(lambda self, x: getattr(self, hostile)(x), **{hostile: nn.Linear(4, 3)})
    report = mq.export(calibrated(net, random(8, 4)), f"{stem}.c", names={"input": hostile + "é", "output": "出"})
    sizes = f"sizeof *{prefix}_a_error_e(0) * {prefix.upper()}_OUTPUT_SIZE"
    assert (
        built_and_run(f'#include "{stem}.h"\nint main(void) {{ return {sizes} - 3; }}', f"./{stem}.c", "-trigraphs")
        == []
    )
    assert report.identical == 1 and (f"start with {prefix!r}" in report.notes[-1]) == (stem != prefix)


@host
@pytest.mark.parametrize(
    ("path", "options", "phrases"),
    [
        ('a"b.c', {}, ["cannot include", "'net.c'"]),
        ("string.c", {}, ["cannot include", "'string.h'"]),
        ("net.c", {"names": {"input": "Run"}}, ["'Run' would be net_run", "another name"]),
        ("net.c", {"names": {"input": "a b", "output": "a-b"}}, ["net_a_b", "as 'a-b' is"]),
        ("dense.c", {"names": {"input": "bytes"}}, ["dense_bytes"]),
        ("net.c", {"io": "uint8"}, ["'uint8'", "int8", "Leave io out"]),
        ("net.c", {"shapes": {"input": (None, 4)}}, ["only fixed sizes"]),
        ("net.c", {"target": "litert"}, ["takes .tflite files", "'c'"]),
        ("net.onnx", {"target": "c"}, ["takes .c files"]),
    ],
)
def test_a_refusal_writes_nothing(path, options, phrases):
    with refused(ValueError, *phrases):
        mq.export(dense(), path, **options)
    assert not list(Path().iterdir())


@host
def test_what_has_no_integer_form_is_refused_before_training():
    with refused(ValueError, "The target 'c' cannot run", "resize_cubic"):
        net = model(lambda self, x: ops.resize(x, (3, 3), mode="bicubic"))
        mq.quantize(net, mq.Config(target="c"), example=random(1, 2, 2, 1))
    with refused(ValueError, "The target 'c' cannot run", "'int4/group2'"):
        mq.export(calibrated(nn.Linear(4, 2), random(4, 4), mq.Config("int4/group2")), "net.c")


@host
def test_a_header_that_cannot_be_written_stops_the_source_too():
    Path("net.h").mkdir()
    with refused(OSError, "net.h"):
        mq.export(dense(), "net.c")
    assert not Path("net.c").exists()


@host
def test_without_a_compiler_the_files_are_written_and_the_report_says_so(monkeypatch, capsys):
    mq.save(q := dense(), "net.safetensors")
    monkeypatch.setenv("CC", "no-such-compiler")
    with pytest.warns(UserWarning, match="has not been checked"):
        report = mq.export(q, "net.c")
    assert (report.samples, report.agrees) == (0, False) and "'no-such-compiler'" in report.notes[0]
    assert main(["export", "net.safetensors", "other.c", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["flash_bytes"] == report.flash_bytes and Path("other.h").exists()
    monkeypatch.setenv("CC", "false")
    with refused(ValueError, "'false' could not check", "Set CC"):
        mq.export(q, "third.c")


@host
def test_the_report_names_layers_that_run_slowly():
    q = calibrated(nn.Sequential(nn.Linear(4, 3)), random(8, 4), mq.Config("uint8"))
    assert "The general kernel runs '0'" in written(q).notes[-1]


def branching(x, first, second):
    y = ops.relu(first(x))
    return ops.softmax(y), ops.tanh(y), second(ops.concat([x, y, ops.concat([x, -y])]))


@host
@pytest.mark.parametrize("activations", ["uint8", "int8/pow2"])
def test_the_count_for_search_is_never_below_the_flash(activations):
    recipes = {"branching": lambda g: (graphs.Lambda(branching, nn.Linear(3, 5), nn.Linear(16, 2)), [(3,)])}
    for name, recipe in (graphs.OPERATIONS | recipes).items():
        q, _ = graphs.quantized(recipe, 0, mq.Config("int3/channel", activations, target="c"), 2)
        assert written(q).flash_bytes <= stored_bytes(q._as_data()) + most_other_bytes(q._as_data()), name


@host
@pytest.mark.parametrize("activations", ["uint8", "binary", "int12"])
@pytest.mark.parametrize(("weights", "bits"), [("binary/channel", 1), ("dorefa2", 2)])
def test_dead_channels_cost_odd_codes_no_further_bit(weights, bits, activations):
    net, x = nn.Sequential(nn.Linear(512, 8), nn.BatchNorm(8), nn.Linear(8, 8)), random(16, 512)
    with_state(net, {"1.weight": [0, 0, 0, 0, 1, 1, 1, 1], "1.bias": [-2, -0.01, 0, 0.7] * 2})
    report = assert_exact(calibrated(net, x, mq.Config(weights, activations)), (x,), "gcc")
    assert report.flash_bytes < 512 * bits + 700


@host
def test_state_is_carried_between_two_layouts():
    def streaming(x, old, conv):
        window = ops.concat([old, x], 2)
        return conv(ops.transpose(window, (0, 2, 1))), window[:, :, 1:]

    net, samples = graphs.Lambda(streaming, nn.Conv1d(2, 3, 4)), (random(6, 2, 1), random(6, 2, 3))
    q = mq.calibrate(mq.quantize(net, example=samples, state={"input_1": "output_1"}), samples)
    frames = cases(q, samples)[0][0]
    plain = run(written(q), [frames], "gcc")
    report = written(q, layout="channels_last")
    assert (report.inputs[1].shape, report.outputs[1].shape) == ((1, 3, 2), (1, 2, 3))
    np.testing.assert_equal(run(report, [frames], "gcc"), plain)
    np.testing.assert_array_equal(plain[1][-1], frames[-3:, :, 0].T)


@host
def test_a_header_of_the_users_own_is_kept_and_an_earlier_export_is_replaced():
    Path("main.h").write_text("void setup(void);")
    with refused(OSError, "'main.h'", "did not write"):
        mq.export(dense(), "main.c")
    assert written(dense()).bytes < written(calibrated(small_net(), few_digits(8)[0])).bytes


@host
def test_a_large_table_has_a_note_and_a_binary_input_has_no_range():
    q = calibrated(graphs.Lambda(ops.sigmoid), random(8, 4), mq.Config(activations="int16"))
    assert "The tables of 'sigmoid'" in written(q).notes[-1]
    written(calibrated(nn.Linear(4, 2), random(8, 4), mq.Config(overrides={"input": {"activations": "binary"}})))
    assert "NET_OUTPUT_MIN" in (header := Path("net.h").read_text()) and "NET_INPUT_MIN" not in header


@pytest.mark.only("torch")
def test_search_counts_all_constants():
    x, _ = few_digits(64)
    net = nn.Sequential(nn.Flatten(), nn.Linear(64, 48), graphs.Lambda(ops.tanh), nn.Linear(48, 10))
    found = mq.search(net, x, mq.Config(target="c"), max_bytes=3300, progress=False)
    assert found.bytes - 64 <= mq.export(found.model, "net.c", check=x).flash_bytes <= found.bytes <= 3300


@host
@pytest.mark.slow
def test_the_manuals_program_builds_with_cmake():
    needs("cmake", "gcc")
    page = (ROOT / "docs/c.md").read_text()
    x, _ = few_digits(8)
    written(calibrated(small_net(), x), "digits.c")
    for language, name in (("c", "main.c"), ("cmake", "CMakeLists.txt")):
        Path(name).write_text(re.search(rf"```{language}\n(.*?)```", page, re.DOTALL)[1])
    for command in ("cmake -B build", "cmake --build build"):
        emulator.call(*command.split(), folder=".")
    assert re.fullmatch(r"class \d\n", emulator.call("build/app", folder="."))
