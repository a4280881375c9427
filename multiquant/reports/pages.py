"""Self-contained HTML pages, from the templates in this folder."""

import html
import math
import os
from collections.abc import Callable
from typing import Any

from .._base import atomic
from ..backend_api import selection


def render(template: str, **values: Any) -> str:
    selection.require_extra("report", "A report's page")
    import jinja2

    templates = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__, "."),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    return templates.get_template(template).render(**values)


def save(page: Callable[[], str], path: str | os.PathLike[str]) -> None:
    atomic.write(atomic.check_writable(path), page().encode(errors="backslashreplace"))


def in_notebook(page: Callable[[], str], table: Callable[[], str]) -> str:
    if not selection.has_extra("report"):
        return table()
    # An iframe keeps the page's styles and the notebook's apart.
    return f'<iframe sandbox srcdoc="{html.escape(page())}" style="width:100%;height:800px;border:0"></iframe>'


def decibels(value: float | None) -> str:
    return "" if value is None else "exact" if value == math.inf else f"{value:z.1f}"
