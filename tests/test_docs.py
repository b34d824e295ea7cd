"""The code in the README and the guides runs as it stands."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]


@pytest.mark.parametrize(
    ("page", "made"),
    [
        ("README.md", "markowitz.h5"),
        ("docs/tutorial.md", "heating.png"),
        ("docs/delays.md", "harvest.h5"),
        ("docs/pdes.md", "reaction.h5"),
        ("docs/families.md", "family.h5"),
        ("docs/populations.md", "banks.h5"),
        ("docs/methods.md", "steering.png"),
        ("docs/data.md", "returns.h5"),
        ("docs/networks.md", "huddle.h5"),
        ("docs/operators.md", "tracking.h5"),
    ],
)
@pytest.mark.slow
def test_the_python_blocks_run(page, made, tmp_path):
    script = tmp_path / "page.py"
    script.write_text("\n".join(re.findall(r"```python\n(.*?)```", (ROOT / page).read_text("utf-8"), re.S)), "utf-8")
    done = subprocess.run([sys.executable, script], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert (tmp_path / made).exists()


def test_links_lead_somewhere():
    pages = [ROOT / "README.md", *ROOT.glob("docs/*.md")]
    links = [(page, link) for page in pages for link in re.findall(r"\]\(([\w./-]+)[)#]", page.read_text("utf-8"))]
    assert links
    assert [(page.name, link) for page, link in links if not (page.parent / link).exists()] == []
