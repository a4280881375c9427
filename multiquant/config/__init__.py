"""`Config`, and the files that it is read from."""
