"""`multiquant conformance --model`: a user's model on each backend, against a recording of it on one."""
