"""What torch's hooks need, and the tools that find layers by their class."""

import contextlib
import sys
from collections.abc import Iterable, Mapping
from typing import Any

import torch

from multiquant._base import InvalidType
from multiquant.backend_api import Function, contract

from ..scoped import SharedSetting
from . import checkpointing

_EAGER = SharedSetting(lambda: torch.compiler.set_stance("force_eager"))


class _BatchNorm(torch.nn.modules.batchnorm._BatchNorm):
    """Lets tools such as `update_bn` find one of our BatchNorms, which keeps its own state and computation."""

    _version = 1
    _load_from_state_dict = torch.nn.Module._load_from_state_dict
    extra_repr = torch.nn.Module.extra_repr

    def __init__(self) -> None:
        torch.nn.Module.__init__(self)

    def reset_running_stats(self) -> None:
        self._reset_statistics()

    @property
    def num_features(self) -> int:
        return len(getattr(self, self._statistics[0]))

    @property
    def affine(self) -> bool:
        return self.weight is not None

    @property
    def num_batches_tracked(self) -> Any:
        # SyncBatchNorm's conversion reads this, and would put in a layer that takes another axis for the channels.
        # Any other reader, such as `hasattr`, has to find the attribute missing.
        if sys._getframe(1).f_code.co_name != "convert_sync_batchnorm":
            raise AttributeError("num_batches_tracked")
        raise InvalidType(
            "multiquant's BatchNorm has no num_batches_tracked, and cannot become a SyncBatchNorm. To share "
            "statistics between workers, convert the float model, and use mq.quantize_layers."
        )

    @property
    def track_running_stats(self) -> bool:
        return True

    @track_running_stats.setter
    def track_running_stats(self, tracks: bool) -> None:
        if not tracks:
            raise InvalidType(
                "multiquant's BatchNorm needs its running statistics, so track_running_stats cannot be False. "
                "To hold them, call eval() on it, or use mq.freeze."
            )


class _BatchNorm1d(_BatchNorm, torch.nn.BatchNorm1d):
    pass


class _BatchNorm2d(_BatchNorm, torch.nn.BatchNorm2d):
    pass


class _Dropout(torch.nn.Dropout):
    inplace = False

    def __init__(self) -> None:
        torch.nn.Module.__init__(self)


class Tools(contract.Tools):
    DROPOUT: type = _Dropout
    HAS_HOOKS = True
    REPLACES_BUFFERS = True
    BATCH_NORMS: Mapping[int | None, type] = {None: _BatchNorm, 2: _BatchNorm1d, 4: _BatchNorm2d}
    is_checkpointing = staticmethod(checkpointing.is_active)

    def has_hooks(self, module: Any) -> bool:
        tables = module._forward_hooks, module._forward_pre_hooks, module._backward_hooks, module._backward_pre_hooks
        return any([len(table) > 0 for table in tables])

    def forward_hooks(self, module: Any) -> list[Any]:
        return [*module._forward_pre_hooks, *module._forward_hooks]

    def without_compilers(self, modules: Iterable[Any]) -> contextlib.AbstractContextManager[Any]:
        is_compiled = any(hasattr(x, "_orig_mod") or getattr(x, "_compiled_call_impl", None) for x in modules)
        return _EAGER if is_compiled else contextlib.nullcontext()

    def uncompiled(self, function: Function) -> Function:
        disabled = torch._disable_dynamo(function)

        def call(*args: Any) -> Any:
            # The first call of `disabled` imports the compiler, which takes seconds.
            return (disabled if torch.compiler.is_compiling() else function)(*args)

        return call
