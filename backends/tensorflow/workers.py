"""Collectives by tf.distribute: among the replicas of `strategy.run`, or the workers in TF_CONFIG."""

import itertools
import os
import zlib
from typing import Any

from multiquant._base import InvalidValue
from multiquant.backend_api import Flag, Function, Shape, Tensor, contract

from ..launching import is_worker_process
from .framework import eager_context, tf

_GROUP_KEY = 0x6D71_0000  # far from the keys that tf.distribute strategies use
_KEYS_FOR_A_SHAPE = 16
_calls = itertools.count()


def _place() -> tuple[int, int]:
    """This worker's index, and how many there are."""
    if not os.environ.get("TF_CONFIG"):
        return 0, 1
    try:
        resolver = tf.distribute.cluster_resolver.TFConfigClusterResolver()
        cluster, task = resolver.cluster_spec(), (resolver.task_type, resolver.task_id)
    except (ValueError, TypeError, AttributeError) as error:
        raise InvalidValue(f"TF_CONFIG cannot be read ({error}). Correct it, or leave it unset.") from error
    if not cluster or "ps" in cluster.jobs or task[0] not in ("chief", "worker", None):
        return 0, 1
    tasks = [
        (job, number) for job in ("chief", "worker") if job in cluster.jobs for number in cluster.task_indices(job)
    ]
    if task not in tasks:
        raise InvalidValue(f"TF_CONFIG names the task {task}, but its cluster has only {tasks}. Name one of those.")
    return (tasks.index(task), len(tasks)) if len(tasks) > 1 and is_worker_process() else (0, 1)


_index, _count = _place()
_strategy = _too_late = None
if _count > 1 and eager_context.context().coordination_service is None:  # else the user has made a strategy
    try:
        # It starts the server that collectives need, which is possible only before the first operation.
        _strategy = tf.distribute.MultiWorkerMirroredStrategy()
    except RuntimeError as error:
        _too_late = error


def _collective(operation: Function, x: Tensor, **attributes: str) -> Tensor:
    # A key is tied to one shape, is never freed, and cannot be used twice in close succession.
    kind = zlib.crc32(repr((attributes, x.dtype.name, x.shape.as_list())).encode()) % (2**31 // _KEYS_FOR_A_SHAPE)
    key = kind * _KEYS_FOR_A_SHAPE + next(_calls) % _KEYS_FOR_A_SHAPE
    with tf.device("/CPU:0"):
        return operation(
            input=x, group_size=_count, group_key=_GROUP_KEY, instance_key=key, ordering_token=[], **attributes
        )


class Workers(contract.Workers):
    def index(self) -> int:
        return _index

    def count(self) -> int:
        return _count

    def connect(self) -> None:
        if _too_late is not None:
            raise InvalidValue(
                f"TF_CONFIG names {_count} workers, but TensorFlow ran an operation before they could connect. "
                "Put `from multiquant import nn` at the top of the script."
            ) from _too_late

    def replicas(self) -> int:
        context = tf.distribute.get_replica_context()
        return 1 if context is None else context.num_replicas_in_sync

    def gather(self, x: Tensor, live: Flag) -> Tensor:
        if self.replicas() > 1:
            rows = tf.distribute.get_replica_context().all_gather(x[None], 0)
            return tf.ensure_shape(rows, [self.replicas(), *x.shape])
        if not tf.executing_eagerly():
            # Through Python, collectives keep their order, and match those of a worker that runs its step eagerly.
            return tf.ensure_shape(tf.py_function(lambda x: self.gather(x, True), [x], x.dtype), [_count, *x.shape])
        return tf.reshape(_collective(tf.raw_ops.CollectiveGatherV2, tf.reshape(x, [-1])), [_count, *x.shape])

    def total(self, x: Tensor) -> Tensor:
        return _collective(tf.raw_ops.CollectiveReduceV2, x, merge_op="Add", final_op="Id")

    def can_run_eagerly(self) -> bool:
        return tf.executing_eagerly() or self.replicas() == 1

    def run_eagerly(self, update: Function, settings: Any, x: Tensor, state: Shape) -> Any:
        if tf.executing_eagerly():
            return update(settings, x, state)
        found = tf.py_function(
            lambda x, *state: update(settings, x, state), [x, *state], [item.dtype for item in state]
        )
        return tuple(tf.ensure_shape(new, old.shape) for new, old in zip(found, state, strict=True))
