"""The TensorFlow backend."""

from multiquant.backend_api import RequiredOps, RequiredRuntime

from . import ops, runtime
from . import workers as workers  # imported now, since workers must connect before the first operation

OPS: RequiredOps = ops
RUNTIME: RequiredRuntime = runtime
