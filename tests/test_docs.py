"""The manual's examples run, and what it lists and links to is there."""

import inspect
import re
from pathlib import Path

import pytest

import gpulab as gl

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
EXAMPLES = {page.stem: re.findall(r"^```python\n(.*?)^```", page.read_text(), re.S | re.M) for page in PAGES}


def public(module):
    return {name: value for name, value in vars(module).items() if not name.startswith("_") and callable(value)}


@pytest.mark.parametrize("page", [name for name, blocks in EXAMPLES.items() if blocks])
def test_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))  # the examples tune
    script = tmp_path / "page.py"
    script.write_text("\n".join(EXAMPLES[page]))
    exec(compile(script.read_text(), script, "exec"), {"__name__": "page"})


def test_links_lead_somewhere():
    links = [(page, link) for page in PAGES for link in re.findall(r"\]\(([\w./-]+)[)#]", page.read_text())]
    assert len(links) > 20
    assert [(page.name, link) for page, link in links if not (page.parent / link).exists()] == []


def anchors(page):
    prose = re.sub(r"^```.*?^```", "", page.read_text(), flags=re.S | re.M)
    return {re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in re.findall(r"^#+ (.*)", prose, re.M)}


def test_links_to_sections_find_their_headings():
    links = [
        (page.parent / (file or page.name), anchor)
        for page in [*PAGES, ROOT / "CHANGELOG.md"]
        for file, anchor in re.findall(r"\]\(([\w./-]*)#([\w-]+)\)", page.read_text())
    ]
    assert len(links) > 20
    assert [(target.name, anchor) for target, anchor in links if anchor not in anchors(target)] == []


REFERENCE = {
    gl: "api",
    gl.nn: "api",
    gl.nn.functional: "api",
    gl.optim: "optimizers",
    gl.optim.lr_scheduler: "optimizers",
}


@pytest.mark.parametrize("module", REFERENCE, ids=lambda module: module.__name__)
def test_public_names_are_in_the_manual_and_have_docstrings(module):
    words = set(re.findall(r"\w+", (ROOT / f"docs/{REFERENCE[module]}.md").read_text()))
    assert public(module).keys() - words - {"load_ipython_extension", "missing_names"} == set()
    assert [name for name, value in public(module).items() if not inspect.getdoc(value)] == []
