import os
import re
import runpy
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


@pytest.mark.skipif(not os.environ.get("CI"), reason="`dvc exp run -S` edits a user's params.yaml")
def test_the_table_of_parameters_is_the_schemas():
    written = runpy.run_path(str(ROOT / "docs/parameters.py"))["page"]()
    assert (ROOT / "docs/parameters.md").read_text() == written, "run python docs/parameters.py"
    assert "| `launch.slurm.time` | `04:00:00` |" in written


def anchors(page):
    headings = re.findall(r"(?m)^#+ (.+)$", page.read_text())
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_every_link_between_the_pages_leads_somewhere():
    links = [(page, link) for page in PAGES for link in re.findall(r"\]\((?!http)([^)\s]+)\)", page.read_text())]
    broken = []
    for page, link in links:
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        if not target.exists() or (anchor and anchor not in anchors(target)):
            broken.append((page.name, link))
    assert links and broken == []
