"""Plain Keras, and TensorFlow Model Optimization on the Keras 2 that it needs. Each step is one `tf.function`."""

import tensorflow as tf

from .jobs import LR


def build(job, keras):
    layers, made = keras.layers, [keras.Input((28, 28, 1))]
    for kind, *sizes in job.layers:
        if kind == "conv":
            _, outputs, size, stride, groups = sizes
            options = {"kernel_size": size, "strides": stride, "padding": "same", "use_bias": False}
            conv = layers.DepthwiseConv2D(**options) if groups > 1 else layers.Conv2D(outputs, **options)
            made += [conv, layers.BatchNormalization(momentum=0.9, epsilon=1e-5), layers.ReLU()]
        elif kind in ("dense", "head"):
            made.append(layers.Dense(sizes[1], activation="relu" if kind == "dense" else None))
        else:
            made.append(layers.Flatten() if kind == "flatten" else layers.GlobalAveragePooling2D())
    return keras.Sequential(made)


def train(job, x, y, tick):
    if job.library == "tfmot":
        import tensorflow_model_optimization as tfmot
        import tf_keras as keras
    else:
        import keras

    keras.utils.set_random_seed(job.seed)
    model = build(job, keras)
    if job.library == "tfmot":
        model = tfmot.quantization.keras.quantize_model(model)
    optimizer = keras.optimizers.Adam(LR, epsilon=1e-8)

    @tf.function
    def graph(images, labels, rate):
        optimizer.learning_rate.assign(rate)
        with tf.GradientTape() as tape:
            losses = tf.nn.sparse_softmax_cross_entropy_with_logits(labels, model(images, training=True))
            loss = tf.reduce_mean(losses)
        variables = model.trainable_variables
        optimizer.apply_gradients(zip(tape.gradient(loss, variables), variables, strict=True))
        return loss

    for images, labels, rate in job.batches(x, y):
        tick()
        graph(images, labels, tf.constant(rate)).numpy()
    return {job.setting: lambda images: model(images, training=False).numpy()}
