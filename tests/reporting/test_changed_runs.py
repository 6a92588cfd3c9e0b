"""Comparing, sweeping and searching across changed code and data."""

import json
from pathlib import Path

import pytest

from experiment.config import ExperimentConfig
from experiment.reporting.comparison import Comparison
from experiment.reporting.comparison_page import ComparisonPage
from experiment.reporting.runs import find_runs
from experiment.tuning.changes import ChangeFinder
from tests.support import AUTO, add_parts, command, train, write

DEV, TRAINING = "validation.data_loaders.dev.dataset", "train.data_loader.dataset"
TABLE = """
    class Table(Points):
        def __init__(self, file: Path, limit: int = 100, noise: float = 0.0):
            rows = torch.tensor(np.loadtxt(file)).float()[:limit]
            self.x, self.y = rows[:, :2], rows[:, 2].long()
            if noise:
                self.x = self.x + noise * torch.randn_like(self.x)

    class Hidden(Table):
        def __init__(self):
            super().__init__(Path("dev.txt"))

    class Drawn(Points):
        def __init__(self, seed: int):
            self.x = torch.randn(8, 2, generator=torch.Generator().manual_seed(seed))
            self.y = (self.x.sum(1) > 0).long()

    class Editor:
        def after_train(self, trainer):
            if Path("next.txt").exists():
                Path("next.txt").replace("dev.txt")
"""


def write_table(name, offset, length=8):
    write(name, "".join(f"{row + offset} {-row} {row % 2}\n" for row in range(length)))


@pytest.fixture(autouse=True)
def tables(project):
    add_parts(TABLE)
    write_table("train.txt", 0.1)
    write_table("dev.txt", 0.2)
    write(
        "tables.yaml",
        """
        import: [points.yaml]
        logger: {tensorboard: false}
        train: {steps: 2, data_loader: {batch_size: 4, dataset: {class: Table, file: train.txt}}}
        validation: {data_loaders: {dev: {dataset: {class: Table, file: dev.txt}}}}
        """,
    )


def run(*overrides):
    return train(*overrides, file="tables.yaml")


def compared():
    return Comparison(find_runs(Path("workspace")))


def rankings():
    return [sorted(int(one.folder.name[-1]) for one in ranking) for ranking in compared().rankings]


def seed_counts():
    return sorted(group["seeds"] for group in compared().repeat_statistics())


@pytest.mark.parametrize("dataset", [[], [f"{DEV}.noise=0.1"], [f"{DEV}={{class: Hidden}}"]])
def test_scores_on_changed_validation_data_are_neither_averaged_nor_ranked_together(dataset):
    for seed in range(4):
        write_table("dev.txt", 0.2 if seed < 2 else 0.3)
        run(f"seed={seed}", *dataset)
    assert (rankings(), seed_counts()) == ([[2, 3], [0, 1]], [2, 2])
    comparison = compared()
    for output in (comparison.as_text(), ComparisonPage(comparison).html("runs"), comparison.as_json()):
        assert "The data of validation.dev differs." in output
    assert "data validation.dev" in comparison.as_csv()
    assert [one["ranking"] for one in json.loads(comparison.as_json())["runs"]] == [0, 0, 1, 1]


def test_other_code_or_training_data_is_another_setting():
    run("seed=0")
    write_table("train.txt", 0.5)
    run("seed=1")
    add_parts("EDITED = True")
    run("seed=2")
    assert (rankings(), seed_counts()) == ([[0, 1, 2]], [])
    labels = {one["run"][-1]: one["made_from"] for one in compared().summaries}
    assert labels["0"]["code"] == labels["1"]["code"] != labels["2"]["code"]
    assert labels["0"]["data train"] != labels["1"]["data train"] == labels["2"]["data train"]
    assert "The code differs in parts.py." in compared().as_text()


def test_a_datasets_own_setting_ranks_but_another_file_does_not():
    run(f"{DEV}.limit=4")
    run(f"{DEV}.limit=6")
    assert rankings() == [[0, 1]]
    assert compared().notes == ["The data of validation.dev differs with the dataset's settings."]
    run(f"{DEV}.limit=6", f"{DEV}.file=train.txt")
    assert rankings() == [[2], [0, 1]]


def test_data_that_is_given_the_seed_is_averaged():
    for seed in (0, 1):
        run(f"seed={seed}", f"{DEV}={{class: Drawn, seed: '${{seed}}'}}")
    assert (seed_counts(), compared().notes) == ([2], [])


def test_only_the_folds_of_the_same_data_are_averaged():
    for fold in range(4):
        write_table("train.txt", 0.1 if fold < 3 else 0.5)
        split = f"class: SplitDataset, dataset: {{class: Table, file: train.txt}}, folds: 4, fold: {fold}"
        run(f"{TRAINING}={{{split}, part: rest}}", f"{DEV}={{{split}, part: held_out}}")
    assert [group["folds"] for group in compared().repeat_statistics()] == [1, 3]


def test_a_resumed_run_counts_with_what_its_scores_were_made_from():
    def run(*overrides):
        train(*overrides, "train.model_saver={monitor: count, mode: max}", file="tables.yaml")

    run("seed=0")
    write_table("dev.txt", 0.3, length=9)
    run("seed=0", "train.steps=4", AUTO)
    run("seed=1", "train.steps=4")
    assert (seed_counts(), compared().notes) == ([2], [])
    run("seed=2")
    write_table("train.txt", 0.5)
    run("seed=2", "train.steps=4", AUTO)
    run("seed=3", "train.steps=4")
    labels = {one["run"][-1]: one["made_from"]["data train"] for one in compared().summaries}
    assert labels["2"] == f"{labels['0']}→{labels['3']}"
    assert seed_counts() == [1, 1, 2]
    assert (
        "changed at step 2</th><td>the data of train"
        in Path("workspace/tables/version_2/report.html").read_text()
    )


def test_a_run_without_a_record_is_compared_by_its_settings():
    file = run("seed=0").folder / "run.json"
    file.write_text(json.dumps({**json.loads(file.read_text()), "made_from": None}))
    write_table("dev.txt", 0.3)
    run("seed=1")
    assert (rankings(), seed_counts(), compared().notes) == ([[0, 1]], [2], [])


def test_the_report_shows_the_record():
    parent = run().checkpoint
    folder = run(f"{DEV}.file=train.txt", f"{DEV}.limit=3", f"train.checkpoint.weights={parent}").folder
    record = json.loads((folder / "run.json").read_text())["made_from"]
    section = (folder / "report.html").read_text().partition("Made from")[2].partition("Configuration")[0]
    assert f"parts.py {record['code']['files']['parts.py'][:12]}" in section
    assert f"samples 8, files 1, digest {record['data']['train']['digest'][:12]}" in section
    assert "3 of its 3 samples are in the training data" in section
    assert f"{parent} at step 2, digest {record['parent']['sha256'][:12]}" in section


def test_changed_initial_weights_or_code_are_found():
    weights = Path("weights")
    weights.write_bytes(run().checkpoint.read_bytes())
    folder = run("train.checkpoint.weights=weights").folder

    def changes():
        return ChangeFinder().changes_since(folder, lambda: ExperimentConfig(folder, code_choice="current"))

    assert changes() == []
    weights.write_bytes(run("seed=1").checkpoint.read_bytes())
    run("train.checkpoint.weights=weights")
    assert "parent" in compared().versions.columns
    add_parts("EDITED = True")
    assert changes() == ["parts.py", "the initial weights"]


def test_a_sweep_trains_afresh_after_a_change_and_goes_back_when_it_is_undone():
    def sweep(seeds):
        done = command("sweep", "tables.yaml", f"seed={seeds}", "--json")
        output = json.loads(done.stdout)
        assert len(output["over_seeds"]) == 1
        return {one["run"][-1] for one in output["runs"]}, done.stderr

    for seed in (0, 1):  # These stand for a first sweep, which would take two more processes.
        run(f"seed={seed}", f"tag=seed={seed}_00000000")
    write_table("dev.txt", 0.3)
    versions, messages = sweep("0,1")
    assert versions == {"1"} and messages.count("the data of validation.dev changed after") == 2
    write_table("dev.txt", 0.2)
    versions, messages = sweep("0,1")
    assert versions == {"0"} and messages.count("has finished already") == 2


def test_a_search_stops_at_a_change_and_then_starts_another():
    words = ["search", "tables.yaml", "train.scheduler.optimizer_args.lr=log(0.01,1)", "hooks=[Editor]"]
    write_table("next.txt", 0.3)
    messages = command(*words, "--trials", 3, status=1).stderr
    assert "the search stopped, since the data of validation.dev changed" in messages
    assert len(find_runs(Path("workspace"))) == 1
    assert "so its trials are not used" in command(*words, "--trials", 1).stderr
    assert len(list(Path("workspace").glob("tables_search_????????_2/*/version_0"))) == 1
    write_table("dev.txt", 0.2)
    assert "Going on with the search" in command(*words, "--trials", 1).stderr
