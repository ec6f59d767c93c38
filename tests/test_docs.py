import re
import runpy
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]


def test_the_page_of_fields_is_up_to_date():
    script = runpy.run_path(str(ROOT / "docs" / "make_fields.py"))
    page = script["PAGE"].read_text(encoding="utf-8")
    assert page == script["page"](), "Run `python docs/make_fields.py`."
    assert "| `learning_rate` | `3e-05` |" in page.partition("## lm.RLHFConfig")[2]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\(([\w./-]+)[#)]", page.read_text(encoding="utf-8"))
    assert [target for target in targets if not (page.parent / target).exists()] == []
