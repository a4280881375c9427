"""The PyTorch backend."""

from multiquant.backend_api import RequiredOps, RequiredRuntime

from . import ops, runtime
from . import workers as workers  # imported now, to choose this worker's GPU before any module is made

OPS: RequiredOps = ops
RUNTIME: RequiredRuntime = runtime
