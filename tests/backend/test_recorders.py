import copy
import threading

import numpy as np
import pytest
from helpers import array, model, python, refused, succeeded

import multiquant as mq
from multiquant import nn, ops
from multiquant.fixedpoint import (
    FixedPoint,
    FixedPointRecorder,
    NonTrackFixedPointVariable,
    NonTrackVariable,
    QFloat,
    QFloatRecorder,
    TensorRecorder,
    record_quantization_variables,
    recording,
)


@pytest.fixture(autouse=True)
def recording_is_off(monkeypatch):
    monkeypatch.delenv("RECORDING_ENABLED", raising=False)


def listed(x):
    return mq.to_numpy(x).tolist()


def parts(x):
    return listed(x.values), x.value_bits, listed(x.frac_bits)


def test_the_switch_nests_and_survives_errors(monkeypatch):
    tap = TensorRecorder()
    with recording(True):
        with pytest.raises(KeyError), recording(False):
            assert not tap.recording
            raise KeyError
        assert tap.recording
    assert not tap.recording
    for setting, expected in (("1", True), ("true", False), ("0", False)):
        monkeypatch.setenv("RECORDING_ENABLED", setting)
        assert tap.recording is expected
        with recording(not expected):
            assert tap.recording is not expected


def test_the_switch_does_not_leak_between_threads():
    tap, switched, checked = TensorRecorder(), threading.Event(), threading.Event()
    seen = []

    def work():
        seen.append(tap.recording)
        with recording(False):
            switched.set()
            checked.wait(10)

    with recording(True):
        thread = threading.Thread(target=work)
        thread.start()
        switched.wait(10)
        seen.append(tap.recording)
        checked.set()
        thread.join()
    assert seen == [False, True]


@pytest.mark.only("numpy")
@pytest.mark.slow
def test_the_switch_and_the_tensors_import_no_framework():
    code = (
        "import sys; from multiquant.fixedpoint import recording, FixedPoint; FixedPoint([1], 31, 0) + 1\n"
        "assert not {'torch', 'tensorflow', 'mindspore'} & set(sys.modules)"
    )
    succeeded(python("-c", code))


def test_a_tensor_recorder_keeps_a_copy_of_the_last_recorded_call():
    tap, x, plain = TensorRecorder("tap"), mq.tensor([1.0, 2.0]), np.zeros(18, np.float32)
    plain = plain[-plain.ctypes.data % 64 // 4 :][:2]  # aligned, so that a framework can share its memory
    plain[:] = 3, 4
    assert (tap.name, tap.value) == ("tap", None)
    assert tap(x) is x
    assert listed(tap.value) == [0, 0]
    with recording(True):
        assert tap(x) is x
        assert listed(tap.value) == [1, 2]
        assert tap(plain) is plain
        with refused(ValueError, "'tap'", "(3,)", "(2,)"):
            tap(array([1, 2, 3]))
    plain[:] = 0
    tap(array([5, 6, 7]))
    assert listed(tap.value) == listed(copy.deepcopy(tap).value) == [3, 4]
    assert type(tap.value) is type(x)


def test_integers_are_recorded_exactly():
    tap = TensorRecorder()
    with recording(True):
        tap(mq.tensor([2**40 + 1]))
        with refused(TypeError, "float32", "int64"):
            tap(mq.tensor([0.5]))
    assert listed(tap.value) == [2**40 + 1]


def test_fixed_point_recorders_replace_all_parts_or_none():
    fixed, scaled = FixedPointRecorder(), QFloatRecorder()
    first, second = QFloat(FixedPoint([1, 2], 7, 1), 0.5), QFloat(FixedPoint(mq.tensor([300, 4]), 9, 2), 0.25)
    assert scaled(first) is first and fixed(first.fp) is first.fp
    assert fixed.value is scaled.value is None
    with recording(True):
        for x in (first, second):
            fixed(x.fp)
            scaled(x)
        with refused(ValueError, "shape"):
            scaled(QFloat(first.fp, [1, 2]))
        with refused(TypeError, "takes a FixedPoint"):
            fixed(first)
    scaled(first)
    assert parts(fixed.value) == parts(scaled.value) == ([300, 4], 9, 2)
    assert listed(scaled.value.scales) == 0.25


@pytest.mark.trains
def test_recorders_let_gradients_by_and_records_have_none():
    tap, kept = TensorRecorder(), NonTrackVariable()

    def total(x):
        kept.init_var(x)
        return ops.sum(tap(x * x)) + ops.sum(tap.value) + ops.sum(kept.var)

    with recording(True):
        value, (grad,) = mq.value_and_grad(total)(array([1, 3]))
    assert (listed(value), listed(grad), listed(tap.value)) == (24, [2, 6], [1, 9])


def test_a_non_track_variable_is_initialized_once_and_resets_to_zeros():
    kept, strict = NonTrackVariable("kept"), NonTrackVariable()
    kept.reset_var()
    assert kept.var is None
    with refused(ValueError, "'kept'", "init_var"):
        kept.set_var([1, 2])
    kept.init_var([1, 2])
    kept.init_var([3, 4])
    assert listed(kept.var) == [1, 2]
    kept = copy.deepcopy(kept)
    kept.set_var(mq.tensor([0.5, np.nan, np.inf]))
    assert listed(kept.var)[0] == 0.5
    kept.reset_var()
    assert listed(kept.var) == [0, 0, 0]
    strict.init_var([1, 2], validate_shape=True)
    with refused(ValueError, "(3,)"):
        strict.set_var([1, 2, 3])


def test_a_non_track_fixed_point_variable_keeps_values_and_format():
    kept = NonTrackFixedPointVariable()
    assert kept.var is None
    with refused(TypeError, "FixedPoint"):
        kept.init_var([1, 2])
    with refused(ValueError, "init_var before promote"):
        kept.promote(9)
    kept.init_var(FixedPoint([1, 2], 3, [0, 0]))
    kept.set_var(FixedPoint([100, 5], 7, [1, 2]))
    assert parts(kept.var) == ([100, 5], 7, [1, 2])
    assert parts(kept.promote(9)) == ([100, 5], 9, [1, 2])
    assert parts(kept.expand(9)[0]) == ([200, 5], 9, 2)
    kept.reset_var()
    assert parts(kept.var) == ([0, 0], 7, [0, 0])


def accumulator(**members):
    def forward(self, x):
        self.total.init_var(ops.zeros_like(x))
        self.total.set_var(self.total.var + x)
        self.before(self.total.var - x)
        return self.after(self.total.var)

    return model(forward, total=NonTrackVariable(), before=TensorRecorder(), after=TensorRecorder(), **members)


def test_no_recorder_is_trained_or_saved():
    made = accumulator(weight=nn.Parameter([1.0]))
    with recording(True):
        made(array([[1, 2]]))
    assert list(mq.state_dict(made)) == list(mq.parameters(made)) == ["weight"]
    natives = {"torch": "state_dict", "mindspore": "parameters_dict", "tensorflow": "get_weights"}
    if mq.backend() in natives:
        assert len(getattr(made, natives[mq.backend()])()) == 1


def test_record_quantization_variables_runs_one_batch_between_resets():
    made = accumulator(input_shape=(None, 2))
    made(array([[5, 5]]))
    record_quantization_variables(made)
    assert listed(made.before.value) == listed(made.total.var) == [[0, 0]]
    assert 0 < mq.to_numpy(made.after.value).min() < 1
    assert made.training and not made.after.recording
    record_quantization_variables(made, array([[2, 3]]))
    assert listed(made.after.value) == [[2, 3]]
    with refused(ValueError, "input_shape"):
        record_quantization_variables(accumulator())


@pytest.mark.only("tensorflow")
def test_under_tf_function_the_switch_is_read_at_tracing():
    import tensorflow as tf

    made, signature = accumulator(), [tf.TensorSpec((None, 2))]
    quiet, loud = (tf.function(lambda x: made(x), input_signature=signature) for _ in range(2))
    quiet(array([[1, 2]]))
    with recording(True):
        assert listed(quiet(array([[1, 2]]))) == [[2, 4]]
        assert not mq.to_numpy(made.after.value).any()
        loud(array([[1, 2]]))
    loud(array([[10, 20]]))
    assert listed(made.after.value) == [[13, 26]]
    saved = tf.train.list_variables(tf.train.Checkpoint(model=made).write("saved"))
    assert [name for name, _ in saved] == ["_CHECKPOINTABLE_OBJECT_GRAPH"]


@pytest.mark.only("tensorflow")
def test_a_later_trace_may_be_the_first_to_reach_a_recorder():
    import tensorflow as tf

    taps = {1: TensorRecorder(), 2: TensorRecorder()}
    step = tf.function(lambda x: taps[x.shape[0]](x + 1))
    with recording(True):
        step(array([1]))
        step(array([2, 3]))
    assert [listed(tap.value) for tap in taps.values()] == [[2], [3, 4]]
