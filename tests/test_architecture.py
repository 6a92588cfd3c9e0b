"""What docs/architecture.md says of the code. import-linter holds the direction of the imports."""

import re

from tests.support import ROOT

PACKAGES = ("labrig", "experiment", "structure", "data", "concern")


def test_experiment_keeps_its_files_in_folders():
    assert 0 < len(list((ROOT / "experiment").glob("*.py"))) <= 8


def test_the_only_private_name_of_torch_is_the_one_that_has_no_public_form():
    private = re.compile(r"\b(?:torch|dist|nn)(?:\.\w+)*(?:\.| import )(_[a-z]\w*)")
    sources = [file.read_text() for package in PACKAGES for file in (ROOT / package).rglob("*.py")]
    assert [name for text in sources for name in private.findall(text)] == ["_get_default_store"]


def test_the_files_that_the_map_names_exist():
    page = (ROOT / "docs/architecture.md").read_text(encoding="utf-8")
    named = re.findall(r"`([\w/]+\.py)`", page)
    deleted = [task for task in ("detection", "recognition") if not (ROOT / "experiment" / task).is_dir()]
    named = [name for name in named if name.partition("/")[0] not in deleted]
    assert named
    files = [file.as_posix() for one in (*PACKAGES, "tests") for file in (ROOT / one).rglob("*.py")]
    assert [name for name in named if not any(file.endswith(f"/{name}") for file in files)] == []
