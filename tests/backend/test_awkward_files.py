"""Places that cannot be written, files that cannot be read or are too large, and files that must not vary."""

import contextlib
import gzip
import os
import runpy
import struct
import sys
import tempfile
import zipfile
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy
from helpers import assert_same_state, calibrated, python, random, refused, succeeded
from hypothesis import given
from hypothesis import strategies as st

import multiquant as mq
from multiquant import nn, ops
from multiquant.cli import files, main
from multiquant.cli.demo_data import load_data
from multiquant.ir import checkpoint

resource = pytest.importorskip("resource")
X, Y = random(8, 3), np.arange(8) % 2
NOBODY = 65534


@contextlib.contextmanager
def without_privileges():
    """The superuser ignores permissions."""
    user = os.geteuid()
    os.seteuid(user or NOBODY)
    try:
        yield
    finally:
        os.seteuid(user)


@pytest.fixture
def folder():
    """One that every user can reach, unlike pytest's."""
    with tempfile.TemporaryDirectory() as name:
        Path(name).chmod(0o755)
        yield Path(name)


@contextlib.contextmanager
def room_for(size):
    """To a writer, a limit on the size of files is like a full disk."""
    limits, setting = resource.getrlimit(resource.RLIMIT_FSIZE), sys.dont_write_bytecode
    sys.dont_write_bytecode = True  # an import in the block would leave a cut-off .pyc, which breaks later imports
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        sys.dont_write_bytecode = setting


def eager_loss(outputs, labels):
    """It reads a value, which spares TensorFlow the time to build a graph."""
    mq.to_numpy(labels)
    return ops.cross_entropy(outputs, labels)


def never(progress):
    raise AssertionError("the work has begun")


@pytest.mark.trains
def test_fit_refuses_a_place_that_it_cannot_write_before_any_step(folder):
    net = nn.Linear(3, 200)
    with room_for(4000), refused(OSError, "'run'", "too large"):  # the weights would fit, but not with Adam's state
        mq.fit(net, (X, Y), schedule=never, checkpoint="run")
    with room_for(0), refused(OSError, "'logs'", "log_dir"):
        mq.fit(net, (X, Y), schedule=never, log_dir="logs")
    folder.chmod(0o555)
    for option, path in (("checkpoint", folder / "run"), ("log_dir", folder), ("log_dir", folder / "logs")):
        with without_privileges(), refused(OSError, str(path), "Permission denied"):
            mq.fit(net, (X, Y), schedule=never, **{option: path})
    for path, phrase in (("new/", "folder"), ("absent/run", "Create it"), ("r" * 300, "shorter")):
        with refused(OSError, phrase):
            mq.fit(net, (X, Y), schedule=never, checkpoint=path)
    assert [path.name for path in (*Path().rglob("*"), *folder.iterdir())] == ["logs"]


@pytest.mark.trains
def test_a_read_only_checkpoint_is_refused_only_if_there_is_more_to_train():
    history = mq.fit(nn.Linear(3, 2), (X, Y), loss=eager_loss, checkpoint="run")
    Path("run").chmod(0o444)
    net = nn.Linear(3, 2)
    before = mq.state_dict(net)
    with refused(OSError, "'run'", "read-only"):
        mq.fit(net, (X, Y), epochs=2, schedule=never, checkpoint="run")
    assert_same_state(mq.state_dict(net), before)
    assert mq.fit(net, (X, Y), checkpoint="run") == history


@pytest.mark.trains
def test_training_outlasts_a_full_disk_under_log_dir():
    net = nn.Linear(3, 2)
    with room_for(100), pytest.warns(UserWarning, match="without its log.*'logs'") as caught:
        history = mq.fit(net, (X, Y), epochs=4, loss=eager_loss, log_dir="logs/")
    assert (len(history["loss"]), len(caught)) == (4, 1)


@pytest.mark.only("torch")
def test_a_kernel_runs_though_the_disk_has_no_room_for_its_cache():
    from multiquant.kernels.compiling import kernel

    Path("double.py").write_text("def double(x): return 2 * x")
    double = kernel(runpy.run_path(str(Path("double.py").resolve()))["double"])
    with room_for(0):
        assert double(21) == 42


@pytest.fixture
def q():
    made = calibrated(nn.Linear(3, 2), X)
    mq.save(made, "q")
    np.save("x.npy", X)
    return made


@pytest.mark.only("numpy")
def test_a_read_only_file_is_not_replaced(q, capsys):
    for name in ("kept", "kept.npy", "kept.onnx"):
        Path(name).write_text("precious")
        Path(name).chmod(0o444)
    Path("link").symlink_to("kept")
    for name in ("kept", "link"):
        with refused(OSError, repr(name), "read-only"):
            mq.save(q, name)
    # The inputs are missing, which shows that the refusal comes first.
    for command in (
        "run absent x.npy -o kept.npy",
        "run absent x.npy -o y.npy --record kept",
        "export absent kept.onnx",
    ):
        assert main(command.split()) == 2
        assert "read-only" in capsys.readouterr().err
    assert {path.read_text() for path in Path().glob("kept*")} == {"precious"}


def test_export_and_the_reports_refuse_a_place_before_they_read_any_data(folder):
    q = calibrated(net := nn.Linear(3, 2), X)
    report, unread = mq.compare(net, q, X), map(never, [0] * 99)
    Path("kept.onnx").write_text("precious")
    Path("kept.onnx").chmod(0o444)
    folder.chmod(0o555)
    for write in (lambda to: mq.export(q, to, check=unread), lambda to: mq.profile(q, unread, to), report.save):
        for path, phrase in (("kept.onnx", "read-only"), ("absent/q.onnx", "Create it"), ("q.onnx/", "folder")):
            with refused(OSError, repr(path), phrase):
                write(path)
        with without_privileges(), refused(OSError, "Permission denied"):
            write(folder / "q.onnx")
        with room_for(0), refused(OSError, "'q.onnx'", "too large"):
            write("q.onnx")
    assert sorted(path.name for path in Path().iterdir()) == ["kept.onnx"]
    assert Path("kept.onnx").read_text() == "precious"


@pytest.mark.only("numpy")
def test_run_writes_both_of_its_files_or_neither(q, capsys):
    np.save("x.npy", np.zeros((4000, 3), np.float32))
    with room_for(10_000):  # enough for the compressed vectors only
        assert main(["run", "q", "x.npy", "-o", "y.npy", "--record", "vectors.npz"]) == 2
    assert "'y.npy'" in capsys.readouterr().err
    assert sorted(path.name for path in Path().iterdir()) == ["q", "x.npy"]


@pytest.mark.only("numpy")
@pytest.mark.parametrize(
    ("path", "phrase"),
    [
        ("new/", "folder"),
        ("q/", "folder"),
        ("new/.", "folder"),
        ("", "folder"),
        ("n" * 256, "shorter"),
        ("n" * 256 + "/q", "shorter"),
        ("a\0b", "character"),
        ("loop", "symbolic links"),
    ],
    ids=lambda text: ascii(text[:6]),
)
def test_a_path_that_no_file_can_have_is_refused(q, path, phrase, capsys):
    Path("loop").symlink_to("loop")
    for call in (lambda: mq.save(q, path), lambda: mq.load(path), lambda: mq.profile(q, X, path)):
        with refused((OSError, ValueError), phrase):
            call()
    for command in (["run", "q", path, "-o", "y.npy"], ["run", "q", "x.npy", "-o", "y.npy", "--record", path]):
        assert main(command) == 2
        assert phrase in capsys.readouterr().err
    assert sorted(path.name for path in Path().iterdir()) == ["loop", "q", "x.npy"]


@pytest.mark.only("numpy")
@pytest.mark.parametrize("name", ["模" * 82, "🙂" * 63, "n" * 255, "~draft"], ids=["CJK", "emoji", "longest", "tilde"])
def test_every_legal_name_can_be_written(q, name):
    mq.save(q, name)
    assert_same_state(mq.state_dict(mq.load(name)), mq.state_dict(q))


@pytest.mark.only("numpy")
def test_an_unreadable_file_is_not_reported_as_missing(q, folder):
    (folder / "closed").mkdir()
    for path in (folder / "file", folder / "closed/file"):
        mq.save(q, path)
    for name in ("file", "closed"):
        (folder / name).chmod(0)
    for path in map(str, (folder / "file", folder / "closed/file")):
        for read in (mq.load, load_data, lambda path: files.read_arrays([path])):
            with without_privileges(), pytest.raises(mq.Error, match="Permission denied") as caught:
                read(path)
            assert not isinstance(caught.value, FileNotFoundError)


@pytest.mark.only("numpy")
def test_a_header_over_the_limit_is_refused_before_it_is_parsed():
    with Path("huge").open("wb") as file:
        file.write(struct.pack("<Q", 75_000_000))
        file.truncate(75_000_008)  # zeros, which a parser would refuse in other words
    with refused(ValueError, "'huge'", "75,000,000", "33,554,432"):
        mq.load("huge")


@pytest.mark.only("numpy")
def test_a_model_is_saved_only_if_its_header_is_within_the_limit(q, monkeypatch):
    (size,) = struct.unpack("<Q", Path("q").read_bytes()[:8])
    monkeypatch.setattr(checkpoint, "MOST_HEADER_BYTES", size)
    mq.save(q, "q")
    mq.load("q")
    monkeypatch.setattr(checkpoint, "MOST_HEADER_BYTES", size - 1)
    with refused(ValueError, "not saved", f"{size:,} bytes"):
        mq.save(q, "other")
    assert not Path("other").exists()


@pytest.mark.only("numpy")
def test_arrays_that_claim_to_be_huge_are_refused(q, capsys):
    with Path("x.npy").open("wb") as file:
        np.lib.format.write_array_header_1_0(file, {"descr": "<f4", "fortran_order": False, "shape": (2**50, 3)})
    assert main(["run", "q", "x.npy", "-o", "y.npy"]) == 2
    assert "not a whole .npy file" in capsys.readouterr().err
    with zipfile.ZipFile("shape.npz", "w") as archive:
        archive.write("x.npy")
    with refused(OSError, "'shape.npz'", "more memory"):
        load_data("shape.npz")
    with zipfile.ZipFile("size.npz", "w") as archive:
        archive.write("x.npy")
        archive.getinfo("x.npy").file_size = 3 * 10**9
    with refused(ValueError, "3,000,000,000 bytes", "2,147,483,648"):
        load_data("size.npz")
    Path("train-images-idx3-ubyte.gz").write_bytes(gzip.compress(struct.pack(">4I", 0x803, 10**6, 100, 100)))
    with refused(ValueError, "10,000,000,000 bytes", "2,147,483,648"):
        mq.datasets.fashion_mnist(".")


@pytest.mark.only("numpy")
def test_an_array_file_is_read_whole_or_refused():
    for x in (np.asfortranarray(X), X.astype(">f8"), X[:0]):
        np.save("x.npy", x)
        np.testing.assert_array_equal(files.read_arrays(["x.npy"])[0], x)
    with Path("batches.npy").open("wb") as file:
        for batch in (X[:4], X[4:]):
            np.save(file, batch)
    np.save("x.npy", X)
    Path("crlf.npy").write_bytes(Path("x.npy").read_bytes().replace(b"\n", b"\r\n"))
    np.save("text.npy", X.astype(str))
    for name, phrase in (("batches.npy", "176 more byte"), ("crlf.npy", "as binary"), ("text.npy", "of numbers")):
        with refused(ValueError, repr(name), phrase):
            files.read_arrays([name])


@pytest.mark.only("numpy")
def test_the_demo_takes_rows_of_labels_only_if_each_names_one_class():
    one_hot = np.eye(2)[Y]
    for y in (one_hot, 2 * one_hot - 1, 0.8 * one_hot + 0.1, one_hot.astype(">i4")):
        np.savez("data.npz", x=X, y=y, x_test=X, y_test=Y)
        np.testing.assert_array_equal(load_data("data.npz")[0][1], Y)
    for y in (X, X > 0, one_hot.astype(str)):
        np.savez("data.npz", x=X, y=y)
        with refused(ValueError, "y in 'data.npz'", "each sample"):
            load_data("data.npz")
    np.savez("data.npz", x=np.full((8, 3), 1e300), y=Y)
    with refused(ValueError, "x in 'data.npz'", "finite"):
        load_data("data.npz")


@pytest.mark.only("numpy")
@given(st.data())
def test_a_damaged_file_is_refused_or_gives_what_it_held(q, data):
    np.savez_compressed("data.npz", x=X, y=Y)
    for name, read in (("q", lambda path: mq.state_dict(mq.load(path))), ("data.npz", load_data)):
        content = bytearray(Path(name).read_bytes())
        content[data.draw(st.integers(0, len(content) - 1))] ^= data.draw(st.integers(1, 255))
        Path("damaged").write_bytes(content)
        expected = read(name)
        with contextlib.suppress(mq.Error):
            np.testing.assert_equal(read("damaged"), expected)


@pytest.mark.parametrize("dtype", ["f2", "f4", "f8", "i2"])
def test_big_endian_arrays_give_what_others_give(dtype):
    x, net = (4 * X).astype(f"<{dtype}"), nn.Linear(3, 2)
    big = x.astype(f">{dtype}")
    np.testing.assert_array_equal(mq.to_numpy(mq.tensor(big)), mq.to_numpy(mq.tensor(x)), strict=True)
    np.testing.assert_array_equal(mq.to_numpy(mq.tensor(x, ">f4")), x.astype(np.float32), strict=True)
    np.testing.assert_array_equal(mq.to_numpy(net(big)), mq.to_numpy(net(x)))
    assert mq.evaluate(net, (big, Y.astype(">i4"))) == mq.evaluate(net, (x, Y))


def test_big_endian_arrays_calibrate_and_run_as_integers():
    net, big = nn.Linear(3, 2), X.astype(">f4")
    q, twin = (calibrated(net, x, mq.Config(activations="uint8/percentile")) for x in (X, big))
    assert_same_state(mq.state_dict(twin), mq.state_dict(q))
    np.testing.assert_array_equal(mq.convert(q)(big), mq.predict(q, X))


def test_saves_of_one_model_have_the_same_bytes(q):
    for index in range(8):
        mq.save(mq.load("q") if index == 7 else q, "again")
        assert Path("again").read_bytes() == Path("q").read_bytes()
    assert_same_state(safetensors.numpy.load_file("q"), mq.state_dict(q))


@pytest.mark.only("numpy")
@pytest.mark.slow
def test_every_file_has_the_same_bytes_from_every_process():
    script = """
import sys, numpy as np, multiquant as mq
from multiquant.cli import main
from multiquant.conformance import graphs
mq.seed(0)
name, (q, (x,)) = sys.argv[1], graphs.quantized(lambda g: graphs.net(g, recurrent=False), 2, samples=3)
mq.save(q, f"{name}.safetensors"), np.save("x.npy", x)
mq.export(q, f"{name}.onnx", check=x), mq.export(q, f"{name}.tflite", check=x)
sys.exit(main(["run", f"{name}.safetensors", "x.npy", "-o", f"{name}.y.npz", "--record", f"{name}.vectors.npz"]))
"""
    for name, zone in (("1", "UTC0"), ("2", "JST-9")):
        succeeded(python("-c", script, name, MULTIQUANT_BACKEND="numpy", PYTHONHASHSEED=name, TZ=zone))
    for suffix in ("safetensors", "onnx", "tflite", "y.npz", "vectors.npz"):
        assert Path(f"1.{suffix}").read_bytes() == Path(f"2.{suffix}").read_bytes(), suffix


@pytest.mark.only("numpy")
@pytest.mark.parametrize("path", ["large.onnx", "large.tflite"])
def test_a_model_that_outgrows_its_format_is_refused(monkeypatch, path):
    monkeypatch.setattr("multiquant.targets.file_formats._MOST_BYTES", 64 * 64)
    with refused(ValueError, "hold at most 2 GB", "in parts"):
        mq.export(calibrated(nn.Linear(64, 65), random(4, 64)), path)
    assert not Path(path).exists()
