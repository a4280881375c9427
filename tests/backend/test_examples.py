"""The examples, and the programs in the manual: today's, and those that each release printed."""

import re
import runpy
import zlib
from pathlib import Path

import pytest
from helpers import FRAMEWORKS, ROOT

import multiquant as mq

pytestmark = [pytest.mark.trains, pytest.mark.slow]

FIRST_PAGES = ("README", "index")


def program_of(page):
    """A page's `python` blocks form one program, with asserts of its own."""
    return "\n".join(re.findall(r"^```python\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE))


def has_turn(page_name):
    """The first pages run on all frameworks. The others take turns, since their features have tests of their own.

    A turn follows from the page's name alone, so that a new page moves no other.
    """
    return page_name in FIRST_PAGES or FRAMEWORKS[zlib.crc32(page_name.encode()) % len(FRAMEWORKS)] == mq.backend()


def manual():
    """Each distinct program once, labelled by the oldest page that has it."""
    pages_by_program = {}
    for path in sorted(ROOT.glob("tests/frozen/*/manual/*.py")):
        pages_by_program.setdefault(path.read_text(), []).append(Path(path.parents[1].name, f"{path.stem}.md"))
    for path in (ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))):
        if program := program_of(path):
            pages_by_program.setdefault(program, []).append(path.relative_to(ROOT))
    for program, (oldest, *others) in pages_by_program.items():
        runs_here = has_turn(oldest.stem) or any(page.stem in FIRST_PAGES for page in others)
        yield pytest.param(program, id=oldest.as_posix(), marks=() if runs_here else pytest.mark.thorough)


@pytest.mark.parametrize("program", list(manual()))
def test_a_program_of_the_manual_runs(program):
    """If one of a release fails, mend the library: its users have copied that program."""
    Path("page.py").write_text(program)
    runpy.run_path("page.py")


def test_the_quickstart_reaches_97_percent(capsys):
    runpy.run_path(str(ROOT / "examples/quickstart.py"), run_name="__main__")
    assert float(capsys.readouterr().out.split()[-1]) >= 0.97


def test_the_video_cell_finds_its_target(capsys):
    runpy.run_path(str(ROOT / "examples/video_cell.py"), run_name="__main__")
    found = [float(line.split()[-1]) for line in capsys.readouterr().out.splitlines() if "found" in line]
    assert len(found) == 5
    assert min(found[:2] + found[3:]) > 0.9
    assert found[2] < 0.2
