"""The documentation's examples run, and its links lead somewhere."""

import re
from pathlib import Path

import pytest

import stridewise as sw

ROOT = Path(__file__).parent.parent
README = ROOT / "README.md"
PAGES = [README, *sorted((ROOT / "docs").glob("*.md"))]
EXTRAS = {"onnx", "onnxruntime", "torch", "matplotlib", "mpi4py", "cupy", "safetensors", "dask"}

each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


@each_page
def test_the_python_blocks_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    text, namespace = page.read_text(encoding="utf-8"), {"__name__": "__main__"}
    for block in re.finditer(r"^```python\n(.*?)^```", text, re.MULTILINE | re.DOTALL):
        # The blank lines make a traceback give the page's own line numbers.
        code = compile("\n" * text.count("\n", 0, block.start(1)) + block[1], page, "exec")
        try:
            exec(code, namespace)
        except ImportError as error:
            if (missing := error.name or getattr(error.__cause__, "name", None)) not in EXTRAS:
                raise
            pytest.importorskip(missing)
            raise


@each_page
def test_links_lead_to_files(page):
    prose = re.sub(r"```.*?```|`[^`\n]*`", "", page.read_text(encoding="utf-8"), flags=re.DOTALL)
    targets = re.findall(r"\]\((?!\w+:)([^)#]+)", prose)
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_the_index_lists_every_page():
    text = (ROOT / "docs" / "index.md").read_text(encoding="utf-8")
    assert [page.name for page in PAGES[1:] if f"({page.name})" not in text] == ["index.md"]


def test_every_public_name_is_documented():
    text = "\n".join(page.read_text(encoding="utf-8") for page in PAGES)
    assert [name for name in sw.__all__ if not re.search(rf"(`|sw\.){name}\b", text)] == []
