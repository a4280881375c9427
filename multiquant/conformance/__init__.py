"""The cross-backend suite that `multiquant conformance` and the tests both run."""
