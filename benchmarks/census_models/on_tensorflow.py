"""keras.applications, and published designs in Keras's layers."""

import keras
import tensorflow as tf
from keras import layers

from . import OFFSET, Entry


def application(name, size, values="normal", has_attention=False, **options):
    def build():
        base = getattr(keras.applications, name)(
            weights=None, include_top=False, input_shape=(size, size, 3), pooling="avg", **options
        )
        return keras.Model(base.input, layers.Dense(10)(base.output))

    return Entry(build, (size, size, 3), "keras.applications", values, has_attention)


def u_net(transposed=False):
    def block(x, width):
        for _ in range(2):
            x = layers.ReLU()(layers.BatchNormalization()(layers.Conv2D(width, 3, padding="same", use_bias=False)(x)))
        return x

    x = start = keras.Input((64, 64, 3))
    skips = []
    for width in (8, 16):
        skips.append(block(x, width))
        x = layers.MaxPool2D()(skips[-1])
    x = block(x, 32)
    for skip in reversed(skips):
        width = skip.shape[-1]
        up = layers.Conv2DTranspose(width, 2, 2) if transposed else layers.UpSampling2D(interpolation="bilinear")
        x = block(layers.Concatenate()([up(x), skip]), width)
    return keras.Model(start, layers.Conv2D(2, 1)(x))


def espcn():
    convs = [layers.Conv2D(width, size, padding="same", activation="relu") for width, size in ((32, 5), (16, 3))]
    last = layers.Conv2D(27, 3, padding="same"), layers.Lambda(lambda x: tf.nn.depth_to_space(x, 3))
    return keras.Sequential([keras.Input((32, 32, 3)), *convs, *last])


def camera_net():
    front = keras.Input((24, 24, 3), dtype="uint8"), layers.Rescaling(1 / 255), layers.Conv2D(8, 3, 2)
    slopes = layers.PReLU(keras.initializers.Constant(0.25), shared_axes=[1, 2])
    head = layers.Flatten(), layers.Dense(16), layers.UnitNormalization()
    return keras.Sequential([*front, slopes, layers.SeparableConv2D(16, 3, 2), *head])


def sequence_autoencoder():
    middle = layers.LSTM(16), layers.RepeatVector(12), layers.LSTM(16, return_sequences=True)
    return keras.Sequential([keras.Input((12, 6)), *middle, layers.TimeDistributed(layers.Dense(6))])


def text_classifier():
    embedding = layers.Embedding(50, 16, embeddings_initializer=keras.initializers.RandomNormal(stddev=1))
    return keras.Sequential([embedding, layers.Bidirectional(layers.GRU(16)), layers.Dense(4)])


def with_statistics(model, x):
    norms = {norm: norm.momentum for norm in model.layers if isinstance(norm, layers.BatchNormalization)}
    for norm in norms:
        norm.momentum = 0.0
        norm.beta.assign(norm.beta + OFFSET)
    model(x, training=True)
    for norm, momentum in norms.items():
        norm.momentum = momentum
    return model


LAYERS = "Keras's layers"
MODELS = {
    "MobileNet": application("MobileNet", 64, alpha=0.25),
    "MobileNetV2": application("MobileNetV2", 64, alpha=0.35),
    "MobileNetV3": application("MobileNetV3Small", 64, "pixels", alpha=0.75),
    "EfficientNetB0": application("EfficientNetB0", 64, "pixels"),
    "EfficientNetV2B0": application("EfficientNetV2B0", 64, "pixels"),
    "DenseNet121": application("DenseNet121", 32),
    "NASNetMobile": application("NASNetMobile", 64),
    "ResNet50V2": application("ResNet50V2", 32),
    "InceptionV3": application("InceptionV3", 75),
    "Xception": application("Xception", 71),
    "VGG16": application("VGG16", 32),
    "U-Net, bilinear": Entry(u_net, (64, 64, 3), LAYERS),
    "U-Net, transposed": Entry(lambda: u_net(True), (64, 64, 3), LAYERS),
    "ESPCN super-resolution": Entry(espcn, (32, 32, 3), LAYERS),
    "Face embedding, uint8 input": Entry(camera_net, (24, 24, 3), LAYERS, "pixels"),
    "LSTM autoencoder": Entry(sequence_autoencoder, (12, 6), LAYERS),
    "BiGRU text classifier": Entry(text_classifier, (12,), LAYERS, "tokens"),
}
