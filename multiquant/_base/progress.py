"""Progress bars. They draw on standard error, and only for a person."""

import contextlib
from collections.abc import Callable, Iterator

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn, TimeRemainingColumn

# Takes a title, and the share of the work that is done.
Show = Callable[[str, float], None]


def _watched_console(wanted: bool) -> Console | None:
    console = Console(stderr=True)
    return console if wanted and (console.is_jupyter or console.file.isatty()) else None


@contextlib.contextmanager
def progress_bar(steps: int, done: int, wanted: bool) -> Iterator[Callable[[str, dict[str, float]], None]]:
    """Gives a function to call after each training step."""
    if (console := _watched_console(wanted)) is None:
        yield lambda title, figures: None
        return
    columns = TextColumn("{task.description}"), BarColumn(), TimeRemainingColumn(elapsed_when_finished=True)
    with Progress(*columns, TextColumn("{task.fields[figures]}"), console=console, refresh_per_second=4) as bar:
        task = bar.add_task("", total=steps, completed=done, figures="")

        def advance(title: str, figures: dict[str, float]) -> None:
            text = "  ".join(f"{name} {value:.4f}" for name, value in figures.items())
            bar.update(task, advance=1, description=title, figures=text)

        yield advance


@contextlib.contextmanager
def share_bar(wanted: bool) -> Iterator[Show]:
    """For work whose steps take unequal times."""
    if (console := _watched_console(wanted)) is None:
        yield lambda title, share: None
        return
    columns = BarColumn(), TimeElapsedColumn(), TextColumn("{task.description}", markup=False)
    with Progress(*columns, console=console, refresh_per_second=4) as bar:
        task = bar.add_task("", total=1.0)
        yield lambda title, share: bar.update(task, completed=share, description=title)
