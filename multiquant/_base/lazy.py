"""Public names that are imported at first use, because importing them selects the backend and loads its framework."""

import importlib
from collections.abc import Callable, Mapping
from typing import Any


def lazy_exports(package: dict[str, Any], homes: Mapping[str, str]) -> tuple[Callable[[str], Any], Callable[[], Any]]:
    """A package's `__getattr__` and `__dir__`.

    Args:
        package: Its `globals()`.
        homes: For each module, by relative path, the names that it defines. Any other name in `__all__` is a submodule.
    """

    def find(name: str) -> Any:
        if name not in package["__all__"]:
            raise AttributeError(f"module {package['__name__']!r} has no attribute {name!r}")
        home = next((path for path, names in homes.items() if name in names.split()), None)
        module = importlib.import_module(home or f".{name}", package["__name__"])
        return package.setdefault(name, getattr(module, name) if home else module)

    return find, lambda: [*package["__all__"], *package.keys() & {"__version__"}]
