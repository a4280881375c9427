from multiquant.contract import Ops, Runtime

from . import ops, runtime

OPS: Ops = ops
RUNTIME: Runtime = runtime
