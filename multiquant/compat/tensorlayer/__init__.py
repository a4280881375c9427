"""TensorLayer's quantization functions, helpers and layers, by its names and arguments."""

from typing import TYPE_CHECKING

from ..._base.lazy import lazy_exports
from .functions import (
    bias_fold,
    cabs,
    compute_alpha,
    flatten_reshape,
    mean_var_with_update,
    quantize,
    quantize_active,
    quantize_active_overflow,
    quantize_weight,
    quantize_weight_overflow,
    ternary_operation,
    w_fold,
)
from .helpers import (
    get_collection_trainable,
    get_layers_with_name,
    get_variable_with_initializer,
    get_variables_with_name,
    initialize_global_variables,
    initialize_rnn_state,
    list_remove_repeat,
    merge_networks,
    print_all_variables,
    set_name_reuse,
)

if TYPE_CHECKING:
    from .layers import (
        BinaryConv2d,
        BinaryDense,
        DorefaConv2d,
        DorefaDense,
        QuanConv2d,
        QuanConv2dWithBN,
        QuanDense,
        QuanDenseWithBN,
        Scale,
        Sign,
        TernaryConv2d,
        TernaryDense,
    )

__all__ = [
    "BinaryConv2d",
    "BinaryDense",
    "DorefaConv2d",
    "DorefaDense",
    "QuanConv2d",
    "QuanConv2dWithBN",
    "QuanDense",
    "QuanDenseWithBN",
    "Scale",
    "Sign",
    "TernaryConv2d",
    "TernaryDense",
    "bias_fold",
    "cabs",
    "compute_alpha",
    "flatten_reshape",
    "get_collection_trainable",
    "get_layers_with_name",
    "get_variable_with_initializer",
    "get_variables_with_name",
    "initialize_global_variables",
    "initialize_rnn_state",
    "list_remove_repeat",
    "mean_var_with_update",
    "merge_networks",
    "print_all_variables",
    "quantize",
    "quantize_active",
    "quantize_active_overflow",
    "quantize_weight",
    "quantize_weight_overflow",
    "set_name_reuse",
    "ternary_operation",
    "w_fold",
]


__getattr__, __dir__ = lazy_exports(globals(), {".layers": " ".join(__all__)})
