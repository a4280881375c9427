"""Collectives by torch.distributed: under torchrun, or in a process group of the user's."""

import atexit
import contextlib
import os
from collections.abc import Iterator
from typing import Any

import torch
from torch import distributed
from torch.nn.parallel import DistributedDataParallel

from multiquant.backend_api import Flag, Tensor, contract


def _is_connected() -> bool:
    return distributed.is_available() and distributed.is_initialized()


def _is_launched() -> bool:
    return all(name in os.environ for name in ("RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT"))


def _disconnect() -> None:
    if _is_connected():
        distributed.destroy_process_group()


def _group() -> Any:
    """The process group of the DistributedDataParallel whose forward is running, or None."""
    wrapper = DistributedDataParallel._active_ddp_module
    return None if wrapper is None else wrapper.process_group


class Workers(contract.Workers):
    def index(self) -> int:
        return distributed.get_rank() if _is_connected() else int(os.environ["RANK"]) if _is_launched() else 0

    def count(self) -> int:
        if _is_connected():
            return distributed.get_world_size()
        return int(os.environ["WORLD_SIZE"]) if _is_launched() else 1

    def connect(self) -> None:
        if not _is_connected():
            has_nccl = torch.cuda.is_available() and distributed.is_nccl_available()
            distributed.init_process_group("cpu:gloo,cuda:nccl" if has_nccl else "gloo")
            atexit.register(_disconnect)

    def unwrapped(self, model: Any) -> Any:
        return model.module if isinstance(model, DistributedDataParallel) else model

    def replicas(self) -> int:
        group = _group()
        return 1 if group is None else distributed.get_world_size(group)

    def gather(self, x: Tensor, live: Flag) -> Tensor:
        group, flat = _group(), x.reshape(-1).contiguous()
        rows = [torch.empty_like(flat) for _ in range(distributed.get_world_size(group))]
        distributed.all_gather(rows, flat, group)
        return torch.stack(rows).reshape(len(rows), *x.shape)

    def total(self, x: Tensor) -> Tensor:
        summed = x.detach().clone()
        distributed.all_reduce(summed)
        return summed

    @contextlib.contextmanager
    def seeded_loaders(self, seed: int) -> Iterator[None]:
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(seed)
            yield


# New modules go to the current GPU, so each worker needs its own before it makes any.
if _is_launched() and not _is_connected() and torch.cuda.is_available() and torch.cuda.current_device() == 0:
    torch.cuda.set_device(int(os.environ.get("LOCAL_RANK", 0)) % torch.cuda.device_count())
