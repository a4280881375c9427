"""No call in eval mode uses the range that a quantizer has before it sees data."""

import numpy as np
import pytest
from helpers import model, random, refused, span
from native_layers import dense, framework, in_eval, in_training, sequential, subclassed

import multiquant as mq
from multiquant import nn
from multiquant.backend_api import selection

UNSEEN = "has seen no data"
on_keras = pytest.mark.only("tensorflow")
FORMS = {"graph": lambda net, x: mq.quantize(net, example=x), "layers": lambda net, x: mq.quantize_layers(net)}


def net():
    return nn.Sequential(nn.Linear(1, 1)) if mq.backend() == "numpy" else sequential(dense(1, 1))


def evaluated(q, x):
    return q.eval()(x) if mq.backend() == "numpy" else in_eval(q, mq.tensor(x))


@pytest.mark.parametrize("form", FORMS)
def test_an_eval_call_is_refused_until_the_ranges_are_measured(form):
    x = span(-1, 1, 1)
    q = FORMS[form](net(), x)
    with refused(ValueError, UNSEEN, "mq.calibrate", "training=True" if mq.backend() == "tensorflow" else "mode"):
        evaluated(q, x)
    fresh = mq.state_dict(q)
    np.testing.assert_array_equal(mq.to_numpy(evaluated(mq.calibrate(q, x), x)), mq.predict(q, x))
    mq.load_state_dict(q, fresh)
    with refused(ValueError, UNSEEN):
        evaluated(q, x)


@pytest.mark.parametrize("spec", ["uint8", "uint8/channel/minmax", "uint8/mse", "uint4"])
def test_one_training_call_is_enough_for_each_observer(spec):
    layer, x = nn.Sequential(nn.Quantizer(spec, channels=1)), span(0, 15, 1)
    with refused(ValueError, "In '0'", UNSEEN):
        layer.eval()(x)
    layer.train()(x)
    np.testing.assert_allclose(mq.to_numpy(layer.eval()(x)), x, atol=0.6)


@pytest.mark.only("numpy")
def test_what_needs_no_range_runs_in_eval_mode():
    x = span(-1, 1, 1)
    for spec, role in (("int8/dynamic", "activations"), ("int8/fixed(-1,1)", "activations"), ("int8", "weights")):
        np.testing.assert_allclose(nn.Quantizer(spec, role=role).eval()(x), x, atol=0.5 / 127)
    np.testing.assert_array_equal(model(lambda self, x: x, unused=nn.Quantizer("uint8")).eval()(x), x)


def test_an_uncalibrated_model_can_be_traced_and_profiled():
    x = random(4, 2)
    written = nn.Sequential(nn.Quantizer("uint8"), nn.Linear(2, 2)).eval()
    originals = [written] + ([] if mq.backend() == "numpy" else [mq.quantize_layers(sequential(dense(2, 2)))])
    for original in originals:
        graph = mq.trace(original, x)
        mq.profile(graph, x, "trace.json")
        with refused(ValueError, UNSEEN):
            mq.predict(graph, x)


@pytest.mark.only("torch", "tensorflow", "mindspore")
@pytest.mark.compiles
def test_a_compiled_eval_call_does_not_use_a_placeholder():
    """A compiler that has no assertions gives NaN."""
    x = mq.tensor(np.float32([0, 1.2, 30]))
    compilers = dict(selection.runtime().COMPILERS)
    if mq.backend() == "torch":
        compilers = {"torch.compile": lambda f: framework().compile(f, fullgraph=True, backend="aot_eager")}
    for name, compiler in compilers.items():
        quantizer = nn.Quantizer("uint2/minmax").eval()

        def call(x):
            return quantizer(x)  # noqa: B023

        compiled = compiler(call)
        if name in ("XLA", "mindspore.jit"):
            assert np.isnan(mq.to_numpy(compiled(x))).all()
        else:
            with pytest.raises(Exception, match=UNSEEN):
                compiled(x)
        mq.calibrate(quantizer, span(0, 3))
        assert mq.to_numpy(compiled(x)).tolist() == [0, 1, 3]


@on_keras
@pytest.mark.parametrize("form", FORMS)
def test_a_gradient_tape_needs_training_true(form):
    import tensorflow as tf

    x = span(-1, 1, 1)
    q = FORMS[form](net(), x)
    with refused(ValueError, UNSEEN, "training=True"), tf.GradientTape():
        q(mq.tensor(x))
    in_training(q, mq.tensor(x))
    np.testing.assert_array_equal(mq.to_numpy(q(mq.tensor(x))), mq.predict(q, x))


@on_keras
@pytest.mark.parametrize("form", FORMS)
def test_keras_refuses_to_predict_or_evaluate_a_fresh_model_but_builds_and_fits_it(form):
    keras, x = framework(), span(-1, 1, 1)
    q = FORMS[form](net(), x)
    outer = keras.Sequential([keras.Input((1,)), q])
    outer.compile("sgd", "mse")
    with refused(ValueError, UNSEEN, "training=True"):
        outer.predict(x, verbose=0)
    with refused(ValueError, UNSEEN):
        outer.evaluate(x, x, verbose=0)
    outer.fit(x, x, batch_size=64, validation_data=(x, x), verbose=0)
    np.testing.assert_allclose(outer.predict(x, batch_size=64, verbose=0), mq.predict(q, x), atol=0.02)


@on_keras
def test_a_keras_model_whose_call_has_no_training_argument_needs_calibration():
    """Keras's fit calls such a model as its predict does."""
    x, net = span(-1, 1, 1), subclassed(lambda self, x: self.fc(x), fc=dense(1, 1))
    expected = mq.to_numpy(net(x))
    q = mq.quantize_layers(net)
    q.compile("sgd", "mse")
    with refused(ValueError, UNSEEN):
        q.predict(x, verbose=0)
    with pytest.raises(Exception, match="has a training argument"):
        q.fit(x, x, verbose=0)
    np.testing.assert_allclose(mq.calibrate(q, x).predict(x, verbose=0), expected, atol=0.02)


@on_keras
def test_a_graph_may_evaluate_after_it_has_trained():
    import tensorflow as tf

    quantizer, x = nn.Quantizer("uint2/minmax"), mq.tensor(np.float32([0, 1.2, 3]))
    both = tf.function(lambda x: [quantizer(x, training=True), quantizer(x * 2, training=False)])
    assert mq.to_numpy(both(x)).tolist() == [[0, 1, 3], [0, 2, 3]]
