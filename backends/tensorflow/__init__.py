from multiquant.backend_api.contract import Ops, Runtime, Workers

from . import ops, runtime, workers

OPS: Ops = ops
RUNTIME: Runtime = runtime
WORKERS: Workers = workers
