"""TensorLayer's quantization functions, helpers and layers, by its names and arguments."""

import importlib
from typing import TYPE_CHECKING, Any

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


def __getattr__(name: str) -> Any:
    # Importing the layers fixes the choice of backend, so it is put off. The functions work on any framework.
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    globals()[name] = getattr(importlib.import_module(".layers", __name__), name)
    return globals()[name]
