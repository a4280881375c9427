import re
import runpy

import pytest
from helpers import ROOT

pytestmark = [pytest.mark.trains, pytest.mark.slow]


def test_quickstart(capsys):
    runpy.run_path(ROOT / "examples/quickstart.py", run_name="__main__")
    assert float(capsys.readouterr().out.split()[-1]) >= 0.97


@pytest.mark.parametrize("page", ["README.md", *sorted(f"docs/{path.name}" for path in ROOT.glob("docs/*.md"))])
def test_the_code_in_the_docs_runs(page, tmp_path):
    """A page's `python` blocks form one program, with asserts of its own."""
    blocks = re.findall(r"^```python\n(.*?)^```", (ROOT / page).read_text(), re.DOTALL | re.MULTILINE)
    (tmp_path / "page.py").write_text("\n".join(blocks))
    runpy.run_path(tmp_path / "page.py")
