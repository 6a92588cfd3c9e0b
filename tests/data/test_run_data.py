from pathlib import Path

import cv2
import numpy as np
import pytest

from concern.errors import InputError
from data.recognition.listed import ListedLines
from experiment.config import ExperimentConfig
from experiment.inference.records import RowWriter
from experiment.workflows.check_data import DataCheck
from experiment.workflows.run_data import RunData, read_manifest, splitting_as_in, write_manifest
from tests.support import add_parts, variant, write

NOTES = """
    class Notes:
        def __init__(self, folder: Path, backwards: bool = False):
            self.files = sorted(folder.glob("*.txt"), reverse=backwards)
            self.authors = [int(file.stem) % 25 for file in self.files]

        def __len__(self):
            return len(self.files)

        def __getitem__(self, index):
            return int(self.files[index].stem)
"""
SPLIT = """
    define:
      - {name: notes, class: Notes, folder: notes}
      - {name: rest, class: SplitDataset, dataset: ^notes, part: rest, held_out: 0.2}
      - {name: held, base: rest, part: held_out}
    train: {data_loader: {dataset: ^rest}}
    validation: {data_loaders: {dev: {dataset: ^held}}}
"""


def run_data(file, *overrides, earlier=None, **sections):
    config = ExperimentConfig(file, overrides)
    with splitting_as_in(earlier):
        return RunData(config, config.build(**sections))


def with_datasets(training, scored):
    return variant(
        f"train: {{data_loader: {{dataset: {training}}}}}\n"
        f"validation: {{data_loaders: {{dev: {{dataset: {scored}}}}}}}"
    )


def add_notes(numbers, has_text=True):
    for number in numbers:
        write(f"notes/{number:03}.txt", str(number) * has_text)


@pytest.fixture
def split(project):
    add_parts(NOTES)
    return variant(SPLIT)


@pytest.mark.parametrize("has_text", [True, False])
@pytest.mark.parametrize("overrides", [[], ["rest.group_by=authors"]])
def test_a_split_keeps_its_members_when_its_dataset_grows(split, has_text, overrides):
    add_notes(range(0, 100, 2), has_text)
    first = run_data(split, *overrides)
    write_manifest(Path(), first.manifest)
    earlier, held = read_manifest(Path()), list(first.datasets["validation.dev"])
    add_notes(range(1, 40, 2), has_text)
    assert run_data(split, *overrides, train=None).overlaps(earlier)["validation.dev"].count > 0
    scored = run_data(split, *overrides, earlier=earlier, train=None)
    assert list(scored.datasets["validation.dev"]) == held
    assert scored.changes_since(earlier) == {}
    resumed = run_data(split, *overrides, earlier=earlier)
    trained = set(resumed.datasets["train"])
    assert trained > set(first.datasets["train"]) and not trained & set(held)
    assert list(resumed.changes_since(earlier)) == ["train"]
    if overrides:
        assert not {number % 25 for number in trained} & {number % 25 for number in held}


@pytest.mark.parametrize(
    ("override", "cause"),
    [
        ("held.seed=1", "`seed` is 1 there but 0"),
        ("held.held_out=0.3", "`held_out` is 0.3 there but 0.2"),
        ("held.dataset={base: notes, backwards: true}", "in the same order"),
    ],
)
def test_sides_that_disagree_are_refused(split, override, cause):
    add_notes(range(50))
    with pytest.raises(InputError, match=f"would be trained on, since .*{cause}"):
        run_data(split, override).require_separate()


def test_duplicates_in_a_split_are_counted_and_stop_nothing(split):
    add_notes(range(50))
    for number in range(50, 70):
        write(f"notes/{number:03}.txt", str(number - 50))
    data = run_data(split, "held.dataset={base: notes}")
    data.require_separate()
    trained = {number % 50 for number in data.datasets["train"]}
    count = sum(number % 50 in trained for number in data.datasets["validation.dev"])
    assert count and data.record()["validation.dev"]["in_training"] == {"count": count, "exact": True}
    assert (
        f"validation.dev: {count} of its 14 samples" in list(DataCheck(ExperimentConfig(split)).lines())[-1]
    )


@pytest.mark.parametrize("generator", ["RenderedWords", "RenderedLines"])
def test_a_generator_needs_another_seed_for_validation(project, generator):
    file = with_datasets(f"{{class: {generator}, size: 9}}", f"{{class: {generator}, size: 3}}")
    with pytest.raises(InputError, match=r"3 of its 3 samples .* `seed: 1`"):
        run_data(file).require_separate()
    run_data(file, "validation.data_loaders.dev.dataset.seed=1").require_separate()


@pytest.mark.parametrize("span", ["", ", span: [0, 0.81]"])
def test_training_and_validation_need_separate_spans_of_one_text(project, span):
    for name in ("text.txt", "other.txt"):
        write(name, "a text " * 50)
    text = "class: TextWindows, length: 4, file: text.txt"
    file = with_datasets(f"{{{text}{span}}}", f"{{{text}, span: [0.8, 1]}}")
    with pytest.raises(InputError, match=r"validation\.dev: its `span` \[0\.8, 1\.0\] of text\.txt overlaps"):
        run_data(file).require_separate()
    run_data(file, "train.data_loader.dataset.span=[0, 0.8]").require_separate()
    run_data(file, "train.data_loader.dataset.file=other.txt").require_separate()


def class_folders(folder, *names):
    for name in names:
        Path(folder, name).mkdir(parents=True)
        cv2.imwrite(f"{folder}/{name}/0.png", np.zeros((4, 4), np.uint8))
    return f"{{class: ClassFolders, folder: {folder}}}"


def test_names_decide_the_numbers_of_classes(project):
    parts = class_folders("one", "cat", "emu"), class_folders("two", "ant", "dog")
    file = with_datasets(
        f"{{class: JoinedDataset, datasets: [{', '.join(parts)}]}}", class_folders("dev", "dog", "emu")
    )
    data = run_data(file)
    assert [sample["label"] for sample in data.datasets["train"]] == [1, 3, 0, 2]
    assert data.datasets["validation.dev"].labels.tolist() == [2, 3]
    scored = run_data(file, train=None)
    scored.use_classes_of(data.manifest)
    assert scored.datasets["validation.dev"].labels.tolist() == [2, 3]
    assert scored.changes_since(data.manifest) == {}
    class_folders("dev", "bee")
    with pytest.raises(InputError, match="classes that the training data lacks: bee"):
        run_data(file)


def test_a_users_dataset_with_other_numbers_is_refused(project):
    add_parts("""
        class Named(Points):
            def __init__(self, classes: list[str]):
                super().__init__(20)
                self.classes = classes
    """)
    file = with_datasets("{class: Named, classes: [a, b, c]}", "{class: Named, classes: [a, c]}")
    with pytest.raises(InputError, match="`c` is 1 there, but 2 in training"):
        run_data(file)
    run_data(file, "validation.data_loaders.dev.dataset.classes=[x, y]")


def test_each_row_of_a_list_keeps_its_place(project):
    cv2.imwrite("line.png", np.zeros((32, 64), np.uint8))
    rows = write("list.tsv", "line.png\t###\nline.png\ta\nlost.png\tb\nline.png\tc\nline.png\t###\n")
    dataset, records = ListedLines(Path(rows), skip_unreadable=1), []
    writer = RowWriter(records.append, dataset)
    for sample in dataset:
        writer({"text": sample["text"]})
    writer.write_skipped()
    assert [(record["index"], record.get("text")) for record in records] == list(
        enumerate([None, "a", None, "c", None])
    )
    assert "lost.png" in records[2]["skipped"]
