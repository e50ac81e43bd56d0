"""The manual's links, paths and quotations, and its site."""

import ast
import inspect
import pydoc
import re
import subprocess
import sys
from pathlib import Path

import pytest

from sparktrain import SparkModel, settings

ROOT = Path(__file__).parents[2]
MANUAL = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]
PAGES = [*MANUAL, ROOT / "CHANGELOG.md", *ROOT.glob("examples/**/README.md")]
each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))


def prose(page):
    return re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)


def anchors(page):
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


@each_page
def test_links_lead_to_files_and_headings_that_exist(page):
    for link in re.findall(r"\]\((?!https?:)([^)]+)\)", prose(page)):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        assert target.exists(), link
        assert not anchor or anchor in anchors(target), link


@each_page
def test_the_paths_that_a_page_names_exist(page):
    folders = "benchmarks|conf|examples|scripts|sparktrain|tests"
    named = re.findall(rf"(?<![\w/.-])((?:{folders})/[\w/.-]*\w)", page.read_text())
    named += [f"benchmarks/{name}" for name in re.findall(r"-m benchmarks\.([a-z_]+)", page.read_text())]
    assert [path for path in named if not list(ROOT.glob(f"{path}*"))] == []


def test_the_architecture_page_names_every_folder_and_no_file_that_has_gone():
    package = ROOT / "sparktrain"
    named = set(re.findall(r"`([\w/]+(?:/|\.py))`", prose(ROOT / "docs/explanation/architecture.md")))
    assert [path for path in named if not (package / path).exists() and not (ROOT / path).exists()] == []
    assert {f"{one.parent.name}/" for one in package.glob("*/__init__.py")} <= named


def test_the_pages_that_the_code_names_exist():
    files = [*ROOT.glob("sparktrain/**/*.py"), *ROOT.glob("examples/**/*.py"), *ROOT.glob("conf/*")]
    for file in [*files, *filter(Path.is_file, ROOT.glob("scripts/*"))]:
        for page in re.findall(r"docs/[\w/-]+\.md", file.read_text()):
            assert (ROOT / page).exists(), file


@each_page
def test_python_blocks_parse_and_pass_only_arguments_that_exist(page):
    functions = {"SparkModel": SparkModel, "fit": SparkModel.fit, "predict": SparkModel.predict}
    for block in re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL):
        for call in (node for node in ast.walk(ast.parse(block)) if isinstance(node, ast.Call)):
            if function := functions.get(ast.unparse(call.func).rpartition(".")[2]):
                assert {one.arg for one in call.keywords} <= set(inspect.signature(function).parameters), block


def test_troubleshooting_quotes_messages_that_are_in_the_source():
    texts = []
    for file in ROOT.glob("sparktrain/**/*.py"):
        for node in ast.walk(ast.parse(file.read_text())):
            if isinstance(node, ast.Constant | ast.JoinedStr):
                parts = getattr(node, "values", [node])
                text = "".join(str(part.value) if isinstance(part, ast.Constant) else "…" for part in parts)
                texts.append(re.sub(r"%[sdg]", "…", text))
    quoted = re.findall(r"^> (.+)", prose(ROOT / "docs/how-to/troubleshooting.md"), re.MULTILINE)
    assert len(quoted) > 20
    assert [quote for quote in quoted if not any(quote in text for text in texts)] == []


def test_the_manual_has_at_most_20_000_words():
    assert sum(len(page.read_text().split()) for page in MANUAL) <= 20_000


def test_help_describes_every_argument():
    text = pydoc.plain(pydoc.render_doc(SparkModel))
    for name, option in settings.OPTIONS.items():
        assert f"{name}: {option.help}" in text


@pytest.mark.slow
def test_the_site_builds_with_every_argument_in_its_reference(tmp_path):
    pytest.importorskip("mkdocstrings")
    command = [sys.executable, "-m", "mkdocs", "build", "--strict", "--site-dir", tmp_path]
    built = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert built.returncode == 0, built.stderr
    reference = (tmp_path / "reference/python.html").read_text()
    assert [name for name in settings.OPTIONS if f"<code>{name}</code>" not in reference] == []
