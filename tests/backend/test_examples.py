import re
import runpy

import pytest
from helpers import FRAMEWORKS, ROOT

import multiquant as mq

pytestmark = [pytest.mark.trains, pytest.mark.slow]


def test_quickstart(capsys):
    runpy.run_path(str(ROOT / "examples/quickstart.py"), run_name="__main__")
    assert float(capsys.readouterr().out.split()[-1]) >= 0.97


PAGES = [path for path in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))) if "```python" in path.read_text()]


def marks_for(index, page):
    """The first pages run on all frameworks. The others take turns, since their features have tests of their own."""
    has_turn = page.name in ("README.md", "index.md") or FRAMEWORKS[index % 3] == mq.backend()
    return () if has_turn else pytest.mark.thorough


@pytest.mark.parametrize("page", [pytest.param(x, id=x.name, marks=marks_for(i, x)) for i, x in enumerate(PAGES)])
def test_the_code_in_the_docs_runs(page, tmp_path):
    """A page's `python` blocks form one program, with asserts of its own."""
    blocks = re.findall(r"^```python\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)
    (tmp_path / "page.py").write_text("\n".join(blocks))
    runpy.run_path("page.py")


def test_video_cell(capsys):
    runpy.run_path(str(ROOT / "examples/video_cell.py"), run_name="__main__")
    found = [float(line.split()[-1]) for line in capsys.readouterr().out.splitlines() if "found" in line]
    assert len(found) == 5
    assert min(found[:2] + found[3:]) > 0.9
    assert found[2] < 0.2
