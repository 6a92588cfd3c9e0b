import re
import runpy
import shlex

import pytest

import labrig
from experiment.catalogue import new_registry
from labrig import flags
from tests.support import ROOT, command, write

PAGES = [*sorted(ROOT.glob("*.md")), *sorted((ROOT / "docs").glob("*.md"))]
PAGES_WITH_FRAGMENTS = ["components.md", "logging.md", "optimizers.md", "training.md", "validation.md"]
FILE_NAME = re.compile(r"# ([\w/-]+\.\w+)\n")


def blocks(page, kind):
    found = re.findall(rf"```{kind}\n(.*?)```", (ROOT / "docs" / page).read_text(encoding="utf-8"), re.DOTALL)
    assert found, f"{page} has no {kind} block"
    return found


def save_files(page):
    """Save each block of the page whose first line names a file, and return the names."""
    names = []
    for text in blocks(page, "(?:python|yaml)"):
        if name := FILE_NAME.match(text):
            write(name[1], text)
            names.append(name[1])
    return names


def test_the_language_reference_says_what_happens(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    command("new", ".")
    assert len(save_files("language.md")) == len(blocks("language.md", "yaml"))
    for text in blocks("language.md", "console"):
        typed, *expected = text.splitlines()
        done = command(*shlex.split(typed)[2:], status=2 if expected[0].startswith("error") else 0)
        printed = iter((done.stdout + done.stderr).splitlines())
        assert all(line in printed for line in expected), done.stdout + done.stderr


def test_the_tutorial_ends_with_a_model_that_predicts(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    save_files("tutorial.md")
    runpy.run_path("make_table.py")
    labrig.load("table.yaml").train()
    runpy.run_path("use.py")
    assert float(re.findall(r"tensor\(\[\[(.*?)\]", capsys.readouterr().out)[0]) == pytest.approx(2, abs=0.2)


def test_the_example_of_a_dict_trains_the_model_in_it(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    save_files("python.md")
    names = runpy.run_path("fit.py")
    assert (names["result"].step, names["result"].model.module) == (40, names["net"])
    assert names["net"].weight[0].tolist() == pytest.approx([1, 1, 1, 1], abs=0.01)


@pytest.mark.parametrize("page", PAGES_WITH_FRAGMENTS)
def test_each_fragment_of_a_file_passes_the_check_when_laid_over_the_template(tmp_path, monkeypatch, page):
    monkeypatch.chdir(tmp_path)
    save_files(page)
    command("new", "template")
    fragments = [text for text in blocks(page, "yaml") if not FILE_NAME.match(text)]
    assert fragments
    for text in fragments:
        assert labrig.load(["template/experiment.yaml", write("fragment.yaml", text)]).config["train"]


@pytest.mark.parametrize("page", ["own-data.md", "gpu.md"])
def test_other_examples_pass_the_check(tmp_path, page):
    for text in blocks(page, "yaml"):
        if FILE_NAME.match(text):  # A whole file is part of an example that test_examples.py runs.
            continue
        whole = text if "import" in text else f"import: receipts\n{text}"
        assert labrig.load(write(tmp_path / "example.yaml", whole)).config["train"]


def test_every_flag_that_sets_a_key_and_every_builtin_is_documented():
    page = (ROOT / "docs/commands.md").read_text(encoding="utf-8").replace("--no-", "--")
    assert {flag.long for flag in flags.TRAIN + flags.EVAL} <= set(re.findall(r"--[\w-]+", page))
    docs = {name: one.__doc__ for name, one in new_registry().all_components().items()}
    # A dataclass without a docstring is given its signature as one.
    assert [name for name, text in docs.items() if not text or text.startswith(f"{name}(")] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    def anchors(file):
        headings = re.findall(r"^#+ (.*)", file.read_text(encoding="utf-8"), re.MULTILINE)
        return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}

    broken = []
    for name, anchor in re.findall(r"\]\(([^)#:]*)(?:#([^)]*))?\)", page.read_text(encoding="utf-8")):
        target = page.parent / name if name else page
        if not target.exists() or (anchor and anchor not in anchors(target)):
            broken.append(f"{name}#{anchor}")
    assert broken == []
