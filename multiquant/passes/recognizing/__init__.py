"""Finding attention and norms among simpler ops, however a model wrote them. These passes know ops by name."""

from ...ir.model import Model
from ..editing import Edit
from .attention import merge_attention
from .masks import merge_masks
from .means import merge_means
from .norms import merge_norms

# Each with an op that it needs.
_MERGES = ((merge_norms, "mean"), (merge_masks, "softmax"), (merge_attention, "matmul"), (merge_means, "sum"))


def recognize(model: Model) -> Model:
    """The model must not have a config's quantizers yet."""
    for merge, op in _MERGES:
        if any(node.op == op for node in model.graph.nodes) and merge(edit := Edit(model)):
            model = edit.finish()
    return model
