"""Python runs this first in each process that a test starts, and conftest.py runs it in pytest's own."""

import gc

# At the default of 700, a sixth of a framework's import goes into searching its modules for garbage.
gc.set_threshold(50_000)
