"""Translates Keras's built-in layers to graph operations. Any other layer is imported operation by operation."""

from collections.abc import Mapping
from typing import Any

from multiquant import ops
from multiquant.backend_api import Function, Tensor
from multiquant.frontends.native import elementwise, layers, picking, recurrent, shapes
from multiquant.frontends.native.arguments import knowing, no_effect
from multiquant.frontends.native.recorder import Missing
from multiquant.frontends.native.session import Session

from .framework import keras, tf

_ACTIVATIONS: Mapping[Function, Function] = {
    keras.activations.linear: elementwise.identity,
    keras.activations.relu: ops.relu,
    keras.activations.relu6: ops.relu6,
    keras.activations.hard_silu: ops.hardswish,
}


def _activation(session: Session, layer: Any, x: Tensor) -> Tensor:
    if layer.activation in _ACTIVATIONS:
        return _ACTIVATIONS[layer.activation](x)
    return session.lift(layer.activation(session.lower(x, tf.zeros((), layer.compute_dtype))))


def _channels(layer: Any) -> int:
    return 1 if layer.data_format == "channels_first" else -1


def _dense(session: Session, layer: Any, x: Tensor, training: Any = None) -> Tensor:
    no_effect(training)
    return _activation(session, layer, layers.linear(x, *session.lift((layer.kernel, layer.bias))))


def _convolved(layer: Any, x: Tensor, weight: Tensor, bias: Tensor, groups: int) -> Tensor:
    causal = ((layer.dilation_rate[0] * (layer.kernel_size[0] - 1), 0),)
    padding = causal if layer.padding == "causal" else layer.padding
    return layers.conv(x, weight, bias, layer.strides, padding, layer.dilation_rate, groups, _channels(layer))


def _conv(session: Session, layer: Any, x: Tensor) -> Tensor:
    if type(layer).convolution_op is not keras.layers.Conv2D.convolution_op:  # a subclass may replace it
        raise Missing
    weight, bias = session.lift((layer.kernel, layer.bias))
    return _activation(session, layer, _convolved(layer, x, weight, bias, layer.groups))


def _depthwise(session: Session, layer: Any, x: Tensor) -> Tensor:
    weight, bias = session.lift((layer.kernel, layer.bias))
    return _activation(session, layer, _convolved(layer, x, layers.depthwise_weight(weight), bias, weight.shape[-2]))


def _separable(session: Session, layer: Any, x: Tensor) -> Tensor:
    first, second, bias = session.lift((layer.depthwise_kernel, layer.pointwise_kernel, layer.bias))
    y = _convolved(layer, x, layers.depthwise_weight(first), None, first.shape[-2])
    return _activation(session, layer, layers.conv(y, second, bias, 1, "valid", 1, 1, _channels(layer)))


def _conv_transpose(session: Session, layer: Any, x: Tensor) -> Tensor:
    (weight, bias), channels = session.lift((layer.kernel, layer.bias)), _channels(layer)
    sizes = [shape[2:] if channels == 1 else shape[1:-1] for shape in (x.shape, layer.compute_output_shape(x.shape))]
    window, before = (layer.strides, layer.dilation_rate), None if layer.padding == "same" else 0
    crops = layers.crops_to(sizes[0], sizes[1], layer.kernel_size, *window, before)
    y = layers.conv_transpose(x, shapes.swap_axes(weight), bias, window[0], crops, window[1], 1, channels)
    return _activation(session, layer, y)


def _group_norm(session: Session, layer: Any, x: Tensor, mask: Tensor = None) -> Tensor:
    if mask is not None or layer.axis % x.ndim not in (1, x.ndim - 1):
        raise Missing
    gain, offset = session.lift((layer.gamma, layer.beta))
    return layers.group_norm(x, layer.groups, gain, offset, layer.epsilon, layer.axis)


def _is_switched_off(session: Session, training: Any) -> bool:
    """Whether a layer was called with training=False while the model trains, as a pretrained base often is."""
    return session.recorder.training and training is False


def _batch_norm(session: Session, layer: Any, x: Tensor, training: Any = None, mask: Tensor = None) -> Tensor:
    if mask is not None:
        session.dropped["the batch statistics of a BatchNormalization with a mask, which stays in eval mode"] = None
        raise Missing
    state = session.lift((layer.gamma, layer.beta, layer.moving_mean, layer.moving_variance))
    held = not layer.trainable or _is_switched_off(session, training)
    return layers.batch_norm(x, state, layer.epsilon, 1 - layer.momentum, layer.axis, held)


def _layer_norm(session: Session, layer: Any, x: Tensor) -> Tensor:
    if layer.rms_scaling:
        raise Missing
    axes = [layer.axis] if isinstance(layer.axis, int) else layer.axis
    return layers.layer_norm(x, axes, session.lift(layer.gamma), session.lift(layer.beta), layer.epsilon)


def _embedding(session: Session, layer: Any, x: Tensor) -> Tensor:
    return picking.gather(session.lift(layer.embeddings), x)


def _dropout(session: Session, layer: Any, x: Tensor, training: Any = None) -> Tensor:
    return x if _is_switched_off(session, training) else elementwise.dropout(x, layer.rate)


def _upsample(session: Session, layer: Any, x: Tensor) -> Tensor:
    no_effect(session)
    if getattr(layer, "interpolation", "nearest") != "nearest":
        raise Missing
    channels = _channels(layer) if x.ndim > 3 else -1
    return layers.with_channels_last(lambda x: ops.upsample(x, layer.size), x, channels)


def _recurrent(
    session: Session, layer: Any, x: Tensor, initial_state: Any = None, mask: Tensor = None, training: Any = None
) -> Any:
    no_effect(training)  # but on its dropout, of whose loss the importer warns
    cell, activations = layer.cell, (keras.activations.tanh, keras.activations.sigmoid)
    if mask is not None or (cell.activation, cell.recurrent_activation) != activations:
        raise Missing
    *weights, bias = session.lift((cell.kernel, cell.recurrent_kernel, cell.bias))
    if isinstance(cell, keras.layers.LSTMCell):
        found = recurrent.one_direction("lstm", x, [*weights, bias], initial_state or (None, None), layer.go_backwards)
    elif cell.reset_after:
        weights += [None, None] if bias is None else [bias[0], bias[1]]
        state = initial_state if isinstance(initial_state, (list, tuple)) else [initial_state]
        found = recurrent.one_direction("gru", x, weights, state, layer.go_backwards, update_first=True)
    else:
        raise Missing
    h = found[0][:, -1]
    result = found[0] if layer.return_sequences else h
    return (result, h, *found[1:]) if layer.return_state else result


# A layer's variables follow from these options, or else the importer warns that a graph does not keep them.
_VARIABLES = "kernel bias depthwise pointwise recurrent embeddings beta gamma moving_mean moving_variance activity"
_OF_VARIABLES = " ".join(f"{x}_initializer {x}_regularizer {x}_constraint" for x in _VARIABLES.split())
_OF_ALL = f"{_OF_VARIABLES} use_bias lora_rank lora_alpha quantization_config seed name dtype"
_OF_CONVS = "filters kernel_size strides padding data_format dilation_rate activation"
_OF_LSTM = "units activation recurrent_activation unit_forget_bias dropout recurrent_dropout unroll use_cudnn"
_OF_RENORM = "renorm renorm_clipping renorm_momentum"

LAYERS: Mapping[Function, Function] = {
    getattr(keras.layers, name).call: knowing(f"{_OF_ALL} {options}", getattr(keras.layers, name), rule)
    for names, rule, options in (
        ("Dense", _dense, "units activation"),
        ("Conv1D Conv2D", _conv, f"{_OF_CONVS} groups"),
        ("DepthwiseConv2D", _depthwise, f"{_OF_CONVS} depth_multiplier"),
        ("SeparableConv2D", _separable, f"{_OF_CONVS} depth_multiplier"),
        ("BatchNormalization", _batch_norm, f"axis momentum epsilon center scale synchronized {_OF_RENORM}"),
        ("LayerNormalization", _layer_norm, "axis epsilon center scale rms_scaling"),
        ("Embedding", _embedding, "input_dim output_dim mask_zero weights"),
        ("Dropout SpatialDropout2D", _dropout, "rate noise_shape data_format"),
        ("Activation", _activation, "activation"),
        ("UpSampling1D UpSampling2D", _upsample, "size data_format interpolation"),
        ("Conv1DTranspose Conv2DTranspose", _conv_transpose, f"{_OF_CONVS} output_padding"),
        ("GroupNormalization", _group_norm, "groups axis epsilon center scale"),
        ("LSTM GRU", _recurrent, f"{_OF_LSTM} return_sequences return_state go_backwards stateful reset_after"),
    )
    for name in names.split()
}
