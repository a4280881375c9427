"""The runtimes' own quantizers, and the networks that only they need."""

from pathlib import Path

import numpy as np

# MobileNetV3-Small's blocks: kernel, inner width, outputs, stride, squeeze-and-excite, hard swish.
_BLOCKS = (
    *((3, 16, 16, 2, True, False), (3, 72, 24, 2, False, False), (3, 88, 24, 1, False, False)),
    *((5, 96, 40, 2, True, True), (5, 240, 40, 1, True, True), (5, 240, 40, 1, True, True)),
    *((5, 120, 48, 1, True, True), (5, 144, 48, 1, True, True), (5, 288, 96, 2, True, True)),
    *((5, 576, 96, 1, True, True), (5, 576, 96, 1, True, True)),
)


def tflite_file(model, x, path, io="int8"):
    """A Keras model through the TFLite converter's full-integer quantization, at a batch of 1."""
    import keras
    import tensorflow as tf

    start = keras.Input(batch_shape=(1, *x.shape[1:]))
    converter = tf.lite.TFLiteConverter.from_keras_model(keras.Model(start, model(start)))
    converter.optimizations = [tf.lite.Optimize.DEFAULT]
    converter.representative_dataset = lambda: ([sample[None]] for sample in x)
    converter.target_spec.supported_ops = [tf.lite.OpsSet.TFLITE_BUILTINS_INT8]
    if io == "int8":
        converter.inference_input_type = converter.inference_output_type = tf.int8
    Path(path).write_bytes(converter.convert())


def onnx_files(model, x, plain, quantized, seven_bits):
    """A torch model as a float file, and through quantize_static with the types of its fastest kernels."""
    import torch
    from onnxruntime import quantization

    options = {"input_names": ["input"], "dynamic_axes": {"input": {0: "batch"}}, "dynamo": False}
    torch.onnx.export(model, torch.tensor(x[:1]), plain, **options)
    quantization.quant_pre_process(plain, quantized, skip_symbolic_shape=True)
    feed = iter([{"input": x}])
    reader = type("Reader", (quantization.CalibrationDataReader,), {"get_next": lambda _: next(feed, None)})
    types = {"activation_type": quantization.QuantType.QUInt8, "weight_type": quantization.QuantType.QInt8}
    quantization.quantize_static(quantized, quantized, reader(), per_channel=True, reduce_range=seven_bits, **types)


def keras_resnet(depths, bottleneck):
    """The layers of torch's ResNets, with random weights. The converter takes no torch model."""
    import keras
    from keras import layers

    def conv(x, width, size, stride=1):
        is_padded = stride > 1 and size > 1  # torch pads both sides alike, which "same" does not
        x = layers.ZeroPadding2D(size // 2)(x) if is_padded else x
        y = layers.Conv2D(width, size, stride, "valid" if is_padded else "same", use_bias=False)(x)
        return layers.BatchNormalization()(y)

    start = keras.Input((224, 224, 3))
    x = layers.MaxPool2D(3, 2)(layers.ZeroPadding2D(1)(layers.ReLU()(conv(start, 64, 7, 2))))
    for stage, depth in enumerate(depths):
        for index in range(depth):
            width, stride = 64 << stage, 2 if stage and not index else 1
            y = layers.ReLU()(conv(layers.ReLU()(conv(x, width, 1)) if bottleneck else x, width, 3, stride))
            y = conv(y, 4 * width, 1) if bottleneck else conv(y, width, 3)
            x = layers.ReLU()(y + (x if x.shape == y.shape else conv(x, y.shape[-1], 1, stride)))
    return keras.Model(start, layers.Dense(1000)(layers.GlobalAveragePooling2D()(x)))


def with_statistics(model, x):
    """Give a Keras model with random weights the BatchNorm statistics of `x`, so that its outputs vary."""
    for layer in model.layers:
        if hasattr(layer, "momentum"):
            layer.momentum = 0.0
    model(x, training=True)
    return model


def keras_mobilenet(x, alpha):
    """Keras's MobileNetV3-Small, with scores that are spread as a trained one's are."""
    import keras

    keras.utils.set_random_seed(0)
    model = keras.applications.MobileNetV3Small(x.shape[1:], alpha, weights=None, include_preprocessing=False)
    head = with_statistics(model, x).get_layer("logits")
    scores = np.asarray(keras.Model(model.input, head.output)(x)).reshape(len(x), -1)
    gain = 3 / scores.std(0).mean()
    head.set_weights([head.get_weights()[0] * gain, -scores.mean(0) * gain])
    return model


def torch_mobilenet(x):
    """MobileNetV3-Small in plain torch layers, with random weights and the BatchNorm statistics of `x`."""
    import torch
    from torch import nn

    class Excite(nn.Sequential):
        def forward(self, x):
            return x * super().forward(x)

    class Residual(nn.Sequential):
        def forward(self, x):
            return x + super().forward(x)

    def conv(inputs, outputs, size=1, stride=1, groups=1):
        layer = nn.Conv2d(inputs, outputs, size, stride, size // 2, groups=groups, bias=False)
        return layer, nn.BatchNorm2d(outputs, momentum=1.0)

    torch.manual_seed(0)
    blocks, width = [*conv(3, 16, 3, 2), nn.Hardswish()], 16
    for size, inner, outputs, stride, excites, is_hard in _BLOCKS:
        activation, few = nn.Hardswish if is_hard else nn.ReLU, -(-inner // 32) * 8
        gate = nn.AdaptiveAvgPool2d(1), nn.Conv2d(inner, few, 1), nn.ReLU(), nn.Conv2d(few, inner, 1), nn.Hardsigmoid()
        parts = [*conv(width, inner), activation()] * (inner != width)
        parts += [*conv(inner, inner, size, stride, inner), activation(), *[Excite(*gate)] * excites]
        blocks.append((Residual if (stride, width) == (1, outputs) else nn.Sequential)(*parts, *conv(inner, outputs)))
        width = outputs
    head = nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(576, 1024), nn.Hardswish(), nn.Linear(1024, 1000)
    model = nn.Sequential(*blocks, *conv(width, 576), nn.Hardswish(), *head)
    with torch.no_grad():
        model(torch.tensor(x))
    return model.eval()
