"""The frameworks' other ways to save and serve a model."""

import warnings

import numpy as np
import pytest
from helpers import random
from native_layers import dense, framework, sequential, subclassed

import multiquant as mq
from multiquant import nn

X = random(64, 8)
LOW_BIT = mq.Config("int3/channel")
pytestmark = pytest.mark.filterwarnings("ignore::multiquant.AccuracyWarning")


def inside_keras():
    q = mq.calibrate(mq.quantize(nn.Sequential(nn.Linear(8, 4), nn.BatchNorm(4), nn.Dropout(0.5)), example=X), X)
    return q.train(), sequential(framework().Input((8,)), q)


@pytest.mark.only("tensorflow")
@pytest.mark.slow
def test_keras_exports_eval_mode():
    import tensorflow as tf

    q, outer = inside_keras()
    outer.export("served", verbose=False)
    served = tf.saved_model.load("served")
    np.testing.assert_allclose(served.serve(X), outer.predict(X, verbose=0), atol=1e-6)
    assert q.training


@pytest.mark.only("tensorflow")
def test_a_plain_keras_call_warns_of_a_module_in_training_mode():
    import tensorflow as tf

    with warnings.catch_warnings(action="error", category=UserWarning):
        q, outer = inside_keras()
        outer(X, training=False), q(X)
        with tf.GradientTape():
            outer(X)
    with pytest.warns(UserWarning, match="without training=.*GraphModel inside it is in training mode"):
        outer(X)


@pytest.mark.only("tensorflow")
def test_a_tf_checkpoint_warns_of_what_it_cannot_restore():
    import tensorflow as tf

    def restore(source, destination):
        tf.train.Checkpoint(model=destination).read(tf.train.Checkpoint(model=source).write("saved")).expect_partial()

    net = sequential(dense(8, 4))
    q, twin = mq.calibrate(mq.quantize(net, LOW_BIT, example=X), X), mq.quantize(net, LOW_BIT, example=X)
    with warnings.catch_warnings(action="error", category=UserWarning):
        restore(q, twin)
    np.testing.assert_array_equal(mq.predict(twin, X), mq.predict(q, X))
    with pytest.warns(UserWarning, match="a layer that Keras named 'dense"):
        restore(q, mq.quantize(sequential(dense(8, 4)), LOW_BIT, example=X))
    with pytest.warns(UserWarning, match="codes that refine chose"):
        restore(mq.refine(q, X), twin)


@pytest.mark.only("tensorflow")
def test_saving_a_keras_lora_layer_warns_that_the_adapter_is_merged():
    q = mq.quantize_layers(sequential(framework().Input((8,)), dense(8, 4)), LOW_BIT)
    with warnings.catch_warnings(action="error", category=UserWarning):
        q.save_weights("plain.weights.h5")
    q.layers[0].enable_lora(2)
    with pytest.warns(UserWarning, match="adapter merged.*mq.save"):
        q.save_weights("lora.weights.h5")


@pytest.mark.only("mindspore")
@pytest.mark.parametrize("has_graph", [True, False])
def test_a_mindspore_checkpoint_has_the_codes_of_a_refined_part(has_graph):
    def outer():
        body = mq.quantize(net, LOW_BIT, example=X) if has_graph else mq.quantize_layers(net, LOW_BIT)
        return subclassed(lambda self, x: self.body(x), body=body)

    net = sequential(dense(8, 4))
    saved, loaded = outer(), outer()
    mq.refine(saved.body, X)
    framework().save_checkpoint(saved, "net.ckpt")
    assert framework().load_param_into_net(loaded, framework().load_checkpoint("net.ckpt")) == ([], [])
    np.testing.assert_array_equal(mq.predict(loaded, X), mq.predict(saved, X))


@pytest.mark.only("mindspore")
@pytest.mark.parametrize("level", ["auto", "O2", "O3"])
def test_eval_mode_stays_exact_under_mindspores_mixed_precision(level):
    x = random(16, 256)
    q = mq.calibrate(mq.quantize(sequential(dense(256, 4)), example=x), x)
    expected = mq.convert(q)(x)
    np.testing.assert_array_equal(mq.predict(framework().amp.auto_mixed_precision(q, level), x), expected)


@pytest.mark.only("numpy")
def test_export_warns_of_a_forward_that_was_assigned():
    q = mq.calibrate(mq.quantize(nn.Linear(8, 4), example=X), X)
    q.forward = lambda x, forward=q.forward: forward(x) / 2
    with pytest.warns(UserWarning, match="not the forward that was assigned"):
        mq.export(q, "net.onnx")
