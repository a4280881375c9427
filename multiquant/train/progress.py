"""The progress bar of `fit`."""

import contextlib
from collections.abc import Callable, Iterator

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn, TimeRemainingColumn


@contextlib.contextmanager
def progress_bar(steps: int, done: int, wanted: bool) -> Iterator[Callable[[str, dict[str, float]], None]]:
    """Gives a function to call after each step. It draws on standard error, and only for a person."""
    console = Console(stderr=True)
    if not wanted or not (console.is_jupyter or console.file.isatty()):
        yield lambda title, figures: None
        return
    columns = TextColumn("{task.description}"), BarColumn(), TimeRemainingColumn(elapsed_when_finished=True)
    with Progress(*columns, TextColumn("{task.fields[figures]}"), console=console, refresh_per_second=4) as bar:
        task = bar.add_task("", total=steps, completed=done, figures="")

        def advance(title: str, figures: dict[str, float]) -> None:
            text = "  ".join(f"{name} {value:.4f}" for name, value in figures.items())
            bar.update(task, advance=1, description=title, figures=text)

        yield advance
