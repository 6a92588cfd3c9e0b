"""What docs/architecture.md says of the code. import-linter holds the direction of the imports."""

import ast
import re

from tests.support import ROOT

PACKAGES = ("labrig", "experiment", "structure", "data", "concern")
SOURCES = [file for package in PACKAGES for file in (ROOT / package).rglob("*.py")]
PAGE = (ROOT / "docs/architecture.md").read_text(encoding="utf-8")
# Python documents these, although they start with an underscore.
PUBLIC_IN_PYTHON = {"_asdict", "_fields", "_make", "_replace", "_exit", "_current_frames", "_SimpleCData"}


def names_in(tree):
    """Yield each name that the code imports, takes from another object, or spells out in a text."""
    parts_of_texts = {
        id(part) for node in ast.walk(tree) if isinstance(node, ast.JoinedStr) for part in node.values
    }
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute) and getattr(node.value, "id", None) != "self":
            yield node.attr
        elif isinstance(node, ast.alias):
            yield from node.name.split(".")
        elif isinstance(node, ast.ImportFrom):
            yield from node.module.split(".")
        elif (
            isinstance(node, ast.Constant) and isinstance(node.value, str) and id(node) not in parts_of_texts
        ):
            yield from node.value.split(".")


def test_the_page_lists_exactly_the_private_names_of_other_libraries_that_the_source_uses():
    names = {name for file in SOURCES for name in names_in(ast.parse(file.read_text(encoding="utf-8")))}
    private_names = {name for name in names if re.fullmatch(r"_[A-Za-z]\w*[^_]", name)} - PUBLIC_IN_PYTHON
    own_words = {
        "_args",
        "_class",
        "_kwargs",
        "_best",
        "_img",
        "_loss",
        "_mean",
        "_per_class",
    }  # Keys and names end in these.
    section = PAGE.split("## Private names")[1].split("\n## ")[0]
    listed_names = set(re.findall(r"(?<!\w)_[A-Za-z]\w*", section))
    assert private_names - own_words == listed_names


def test_experiment_keeps_its_files_in_folders():
    assert 0 < len(list((ROOT / "experiment").glob("*.py"))) <= 8


def test_the_files_that_the_map_names_exist():
    named = re.findall(r"`([\w/]+\.py)`", PAGE)
    assert named
    files = [file.as_posix() for file in [*SOURCES, *(ROOT / "tests").rglob("*.py")]]
    assert [name for name in named if not any(file.endswith(f"/{name}") for file in files)] == []
