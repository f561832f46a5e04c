import re
from pathlib import Path

import pytest

from tests.compatibility.interface import SNAPSHOT, exported, interface

ROOT = Path(__file__).resolve().parents[2]


def still_holds(promised, line):
    """A signature may gain parameters at its end, if they have defaults."""
    gained = re.escape(promised[:-1]) + r"(, \*|, \w+=[^=]*?)+\)"
    return line == promised or (promised.endswith(")") and bool(re.fullmatch(gained, line)))


def test_the_public_interface_is_the_recorded_one():
    recorded, now = SNAPSHOT.read_text().splitlines(), interface()
    added = [line for line in now if line not in recorded]
    broken = [old for old in recorded if old not in now and not any(still_holds(old, line) for line in added)]
    assert not broken, "Removing or changing these breaks users. Put them back; see docs/compatibility.md."
    assert not added, (
        "Adding is fine, if it is optional and kept for good. Record it: python -m tests.compatibility.interface"
    )


@pytest.mark.parametrize(
    ("line", "holds"),
    [
        ("f(a, b=1, c=(1, 2), *, d=None)", True),
        ("f(a, b=1, c)", False),
        ("f(a, b=12)", False),
        ("f(a, c=0, b=1)", False),
        ("f(a)", False),
    ],
)
def test_only_optional_parameters_at_the_end_are_no_break(line, holds):
    assert still_holds("f(a, b=1)", line) is holds


def test_configs_and_docs_use_only_exported_names():
    files = [file for glob in ("bundles/*/configs/*.yaml", "configs/*.yaml", "docs/*.md") for file in ROOT.glob(glob)]
    text = "\n".join(file.read_text(encoding="utf-8") for file in [*files, ROOT / "README.md"])
    used = set(re.findall(r"_target_: (monai_conformal[\w.]*)", text))
    for module, names in re.findall(r"from (monai_conformal[\w.]*) import (\w+(?:, \w+)*)", text):
        used |= {f"{module}.{name}" for name in names.split(", ")}
    assert "monai_conformal.pipeline.Model" in used
    assert used - exported().keys() == set()
