"""The examples in README.md and docs/ work.

A page's ```python blocks run in order, in one namespace and an empty folder. A ```yaml block is checked as a bundle
config if it names a `_target_`, and as a policy if it has only a policy's keys. Comments on the lines before a block:

    <!-- test: skip, and why -->      leave the block alone
    <!-- test: save policy.yaml -->   write the block, in any language, to that file
    <!-- test: needs radiographs -->  first call that function of tests/docs_files.py, for the reader's files and names
"""

import inspect
import re
from pathlib import Path

import pytest
import yaml
from monai.bundle import ComponentLocator, ConfigComponent
from monai.utils.module import locate

from monai_conformal.gate.policy import as_gate_policy
from monai_conformal.tasks import as_policy
from monai_conformal.tasks.class_policy import ClassPolicy
from tests import docs_files

ROOT = Path(__file__).resolve().parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
COMMENT = r"<!-- test: *(\w+)[ ,]*([^\n]*?) *-->"
PART = re.compile(rf"{COMMENT}|^(?P<indent> *)```(?P<language>\w*)[^\n]*\n(?P<code>.*?)^ *```", re.M | re.S)


def run_page(page):
    text = page.read_text(encoding="utf-8")
    namespace = {"__name__": "__main__"}
    marks = {}
    for part in PART.finditer(text):
        if part[1] == "needs":
            namespace |= getattr(docs_files, part[2])() or {}
        elif part[1]:
            assert part[1] in ("skip", "save"), f"{page}: unknown comment {part[0]}"
            marks[part[1]] = part[2]
        else:
            code = re.sub(rf"(?m)^{part['indent']}", "", part["code"])
            if "save" in marks:
                Path(marks["save"]).parent.mkdir(parents=True, exist_ok=True)
                Path(marks["save"]).write_text(code, encoding="utf-8")
            if "skip" not in marks and part["language"] == "python":
                padding = "\n" * text.count("\n", 0, part.start("code"))  # tracebacks then show the page's lines
                exec(compile(padding + code, page, "exec"), namespace)
            elif "skip" not in marks and part["language"] == "yaml":
                check_yaml(code)
            marks = {}


def check_yaml(code):
    content = yaml.safe_load(code)
    if "_target_" in code:
        check_components(content)
    elif isinstance(content, dict) and "fdr" in content:
        as_gate_policy(content)
    elif isinstance(content, dict) and ("alpha" in content or content.keys() <= ClassPolicy.model_fields.keys()):
        file = Path(".policy.yaml")
        file.write_text(code if "alpha" in content else f"alpha: 0.1\n{code}", encoding="utf-8")
        as_policy(file)


def check_components(item):
    """Every `_target_` exists and takes the arguments given."""
    if isinstance(item, dict) and "_target_" in item:
        component = ConfigComponent(item, locator=ComponentLocator())
        target = locate(component.resolve_module_name())
        assert target, f"there is no {item['_target_']}"
        inspect.signature(target).bind(**component.resolve_args())
    for child in item.values() if isinstance(item, dict) else item if isinstance(item, list) else ():
        check_components(child)


@pytest.fixture(autouse=True)
def empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_examples_work(page):
    run_page(page)


@pytest.mark.parametrize(
    ("block", "complaint"),
    [
        ("```python\nundefined\n```", "undefined"),
        ("- step\n\n  ```python\n  undefined\n  ```", "undefined"),
        ("```yaml\nalpha: 0.1\nmetod: aps\n```", "metod"),
        ("```yaml\nmethod: best\n```", "method"),
        ("```yaml\nhandlers: [{_target_: monai_conformal.handlers.Saver}]\n```", "there is no"),
        ("```yaml\nload: {_target_: monai_conformal.transforms.LoadDicom, shape: 8}\n```", "shape"),
    ],
)
def test_a_broken_example_fails_unless_it_is_marked(tmp_path, block, complaint):
    page = tmp_path / "page.md"
    page.write_text(f"<!-- test: skip, on purpose -->\n{block}")
    run_page(page)
    page.write_text(f"{page.read_text()}\n\n{block}")
    with pytest.raises(Exception, match=complaint):
        run_page(page)
