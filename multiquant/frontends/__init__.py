"""From a model to a graph: the tracer for `mq.nn` models, and the import of native ones."""
