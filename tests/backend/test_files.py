import functools
import json
import os
import signal
from pathlib import Path

import fuzz
import numpy as np
import pytest
import safetensors.numpy
from helpers import ROOT, assert_same_state, calibrated, few_digits, python, random, refused, small_net
from hypothesis import given, settings
from hypothesis import strategies as st

import multiquant as mq
from multiquant import nn

X, Y = few_digits(32)


@functools.cache
def checkpoint():
    mq.save(calibrated(small_net(), X), "q")
    return Path("q").read_bytes()


@pytest.fixture
def saved():
    Path("q").write_bytes(checkpoint())
    return Path("q")


def rewrite(path, change):
    with safetensors.safe_open(path, "numpy") as file:
        metadata = file.metadata()
    graph, state = json.loads(metadata["multiquant.graph"]), safetensors.numpy.load_file(path)
    change(metadata, graph, state)
    safetensors.numpy.save_file(state, path, metadata | {"multiquant.graph": json.dumps(graph, separators=(",", ":"))})


def test_the_frozen_file_of_version_1_opens_whole():
    loaded = mq.load(ROOT / "tests/frozen/version1.safetensors")
    assert_same_state(mq.state_dict(loaded), safetensors.numpy.load_file(ROOT / "tests/frozen/version1.safetensors"))
    assert not loaded.training
    assert mq.evaluate(loaded, mq.datasets.digits()[1])["accuracy"] > 0.9


def test_a_plain_model_loads_only_into_one_like_it():
    net = small_net()
    mq.save(net, "net")
    with refused(ValueError, "into="):
        mq.load("net")
    fresh = small_net()
    assert mq.load("net", into=fresh) is fresh
    assert fresh.training
    assert_same_state(mq.state_dict(fresh), mq.state_dict(net))
    with refused(ValueError, "'net'", "'weight'"):
        mq.load("net", into=nn.Linear(2, 2))


def test_a_file_of_another_config_is_not_loaded_into_a_model(saved):
    with refused(ValueError, "'int8/channel'", "'int6/channel'"):
        mq.load(saved, into=mq.quantize(small_net(), mq.Config("int6/channel"), example=X))


def test_a_missing_quantizer_or_another_delay_is_noticed():
    mq.save(nn.Linear(2, 2, weight_quant="dorefa2"), "q")
    with refused(ValueError, "'dorefa2'", "'float'"):
        mq.load("q", into=nn.Linear(2, 2))
    mq.save(mq.quantize(small_net(), mq.Config(delay=5), example=X), "q")
    with refused(ValueError, "delay"):
        mq.load("q", into=mq.quantize(small_net(), mq.Config(freeze_bn_delay=1), example=X))


def test_frozen_parameters_stay_frozen():
    net = small_net()
    mq.freeze(net, "0")
    mq.save(mq.quantize(net, example=X), "q")
    assert list(mq.parameters(mq.load("q"))) == ["1.weight", "1.bias", "4.weight", "4.bias"]


def test_unknown_metadata_is_ignored(saved):
    expected = mq.predict(mq.load(saved), X)
    rewrite(saved, lambda metadata, graph, state: metadata.update(author="x"))
    np.testing.assert_array_equal(mq.predict(mq.load(saved), X), expected)
    rewrite(saved, lambda metadata, graph, state: (metadata.pop("multiquant.checksum"), graph.update(comment="y")))
    np.testing.assert_array_equal(mq.predict(mq.load(saved), X), expected)


@pytest.mark.parametrize("share", [0, 0.001, 0.1, 0.6, 0.999])
def test_a_cut_off_file_is_refused(saved, share):
    saved.write_bytes(saved.read_bytes()[: int(share * saved.stat().st_size)])
    with refused(ValueError, "'q'", "cut off"):
        mq.load(saved)


def test_foreign_and_missing_files_are_refused():
    safetensors.numpy.save_file({"w": random(2)}, "other")
    with refused(ValueError, "'other'", "mq.save did not write it"):
        mq.load("other")
    np.savez("arrays.npz", w=random(2))
    with refused(ValueError, "'arrays.npz'", "not a safetensors file"):
        mq.load("arrays.npz")
    with refused(FileNotFoundError, "'nothing'"):
        mq.load("nothing")


@pytest.mark.parametrize(
    ("change", "phrase"),
    [
        (lambda metadata, graph, state: metadata.update({"multiquant.format_version": "99"}), "Upgrade"),
        (lambda metadata, graph, state: graph["nodes"][1].update(op="eval"), "unknown op 'eval'"),
        (lambda metadata, graph, state: graph["nodes"][1]["inputs"].__setitem__(0, "4"), "nothing before it"),
        (lambda metadata, graph, state: graph["nodes"][1]["attrs"].pop("stride"), "does not fit its op"),
        (lambda metadata, graph, state: graph["nodes"][1].update(fused=["4"]), "cannot be fused"),
        (lambda metadata, graph, state: graph["quantizers"]["0.weight_quant"].update(shape=[10**12]), "another shape"),
        (lambda metadata, graph, state: graph.update(nodes=7), "graph.nodes is 7"),
        (lambda metadata, graph, state: state.pop("4.bias"), "'4.bias'"),
        (lambda metadata, graph, state: graph["nodes"][0].update(shape=[None, 10**6, 10**6, 1]), "2^31 values"),
        (lambda metadata, graph, state: graph["nodes"][1]["attrs"].update(padding=[[0, 10**9]] * 2), "beyond its own"),
        (lambda metadata, graph, state: graph["nodes"][1]["attrs"].update(stride=[0, 1]), "stride=(0, 1)"),
        (lambda metadata, graph, state: graph["nodes"][1]["attrs"].update(stride=[3, 3]), "checksum"),
        (lambda metadata, graph, state: state.update({"4.bias": state["4.bias"] + 1e-6}), "checksum"),
    ],
)
def test_an_altered_file_is_refused(saved, change, phrase):
    rewrite(saved, change)
    with refused(ValueError, "'q'", phrase):
        mq.load(saved)


@pytest.mark.only("numpy")
@pytest.mark.slow
def test_no_flipped_bit_changes_a_model_unnoticed(saved):
    content, expected, refusals = saved.read_bytes(), mq.predict(mq.load(saved), X), 0
    for position in range(0, len(content), 11):
        saved.write_bytes(content[:position] + bytes([content[position] ^ 1 << position % 8]) + content[position + 1 :])
        try:
            loaded = mq.load(saved)
        except mq.Error:
            refusals += 1
        else:  # the checksum's own name, or padding
            np.testing.assert_array_equal(mq.predict(loaded, X), expected)
    assert refusals > 0.99 * len(content) / 11


@pytest.mark.only("numpy")
@pytest.mark.parametrize("target", [fuzz.spec, fuzz.text_proto, fuzz.graph])
@settings(max_examples=300)
@given(data=st.binary(min_size=5, max_size=40))
def test_parsers_raise_only_our_errors(target, data):
    target(data)


@pytest.mark.only("numpy")
@pytest.mark.skipif(os.name != "posix", reason="sends a signal")
def test_a_kill_in_the_middle_of_a_save_loses_nothing(saved):
    """Passing the limit on a file's size kills a process that has not chosen to ignore it."""
    before = saved.read_bytes()
    script = """
import resource, signal, multiquant as mq
model, save = mq.nn.Linear(1000, 1000), mq.save
signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
resource.setrlimit(resource.RLIMIT_FSIZE, (10**6, 10**6))
save(model, "q")
"""
    assert python("-c", script, MULTIQUANT_BACKEND="numpy").returncode == -signal.SIGXFSZ
    assert saved.read_bytes() == before
    assert [path.stat().st_size for path in Path().glob(".q.*.tmp")] == [10**6]


@pytest.mark.skipif(os.name != "posix", reason="limits the size of files")
def test_a_save_that_fails_leaves_the_older_file_whole(saved):
    import resource

    before, limits = saved.read_bytes(), resource.getrlimit(resource.RLIMIT_FSIZE)
    larger = nn.Linear(1000, 1000)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1_000_000, limits[1]))
    try:
        with refused(OSError, "'q'", "unchanged"):
            mq.save(larger, saved)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert saved.read_bytes() == before
    assert list(Path().iterdir()) == [saved]
    with refused(FileNotFoundError, "absent", "Create it"):
        mq.save(larger, "absent/q")


@pytest.mark.parametrize("restore", [lambda q, saved: mq.load("q", into=q), mq.load_state_dict])
def test_state_loads_into_a_model_that_never_ran(restore):
    x = random(32, 2)
    q = calibrated(nn.Linear(2, 3), x)
    mq.save(q, "q")
    fresh = mq.quantize(nn.Linear(2, 3), example=x)
    restore(fresh, mq.state_dict(q))
    np.testing.assert_array_equal(mq.predict(fresh, x), mq.predict(q, x))


@pytest.mark.trains
def test_learned_steps_do_not_start_again_after_loading():
    x, y = few_digits()
    q = mq.quantize(small_net(), mq.Config("int4", "uint4"), example=x)
    mq.fit(q, (x, y), batch_size=64)
    mq.save(q, "q")
    loaded = mq.load("q").train()
    loaded(10 * x)
    saved, after = ({k: v for k, v in mq.state_dict(m).items() if k.endswith(".step")} for m in (q, loaded))
    assert len(saved) == 3
    assert_same_state(after, saved)
