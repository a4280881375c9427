"""Makes the top-level backends/ folder importable as multiquant.backends in a checkout.

In a built package, that folder is installed in this file's place and wins over it.
"""

from pathlib import Path

__path__ = [str(Path(__file__).resolve().parent.parent / "backends")]
