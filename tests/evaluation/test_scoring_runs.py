"""Each score says what it came from, and belongs to the run, the data and the overrides that were named."""

import errno
import hashlib
import json
import shutil
from pathlib import Path

import pytest
import torch
from PIL import Image

import labrig
from concern.errors import InputError, WriteError
from tests.inference.support import labrig_
from tests.support import RUN, add_parts, checkpoint, command, same, train, write
from tests.test_whole_outputs import full_disk

pytestmark = pytest.mark.usefixtures("project")

SHORT = "train.steps=4"
OTHER = RUN.with_name("version_1")
DEV = "validation.data_loaders.dev"


def read(file):
    return json.loads(Path(file).read_text())


def lines(file="predictions.jsonl"):
    return [json.loads(line) for line in Path(file).read_text().splitlines()]


def score(source, *overrides, **options):
    return labrig.load(source, overrides).evaluate(**options).scores


def test_each_eval_is_kept_with_all_that_gave_its_score():
    trained = train(SHORT)
    labrig_("eval", RUN)
    labrig_("eval", RUN, f"{DEV}.dataset.size=7", "--resume", "best")
    first, second = read(RUN / "evals/0.json"), read(RUN / "evals/1.json")
    assert (first["scores"], first["overrides"], first["step"]) == (trained.scores, {}, 4)
    assert second == read("results/scores.json")
    assert second["overrides"] == {f"{DEV}.dataset.size": 7, "evaluation.resume": "best"}
    assert second["sha256"] == hashlib.sha256((RUN / "model/best").read_bytes()).hexdigest()
    assert first["made_from"]["code"] == read(RUN / "run.json")["made_from"]["code"]
    data = [record["made_from"]["data"]["evaluation.dev"] for record in (first, second)]
    assert [entry["samples"] for entry in data] == [101, 7] and data[0]["digest"] != data[1]["digest"]


def test_a_run_that_cannot_be_written_to_is_still_scored(monkeypatch, capfd):
    trained, mkdir = train(SHORT), Path.mkdir

    def refuse_inside_run(path, *arguments, **options):  # Permissions would not stop the user root.
        if path.absolute().is_relative_to(RUN.absolute()):
            raise OSError(errno.EROFS, "Read-only file system")
        mkdir(path, *arguments, **options)

    monkeypatch.setattr(Path, "mkdir", refuse_inside_run)
    labrig_("eval", RUN)
    assert read("results/scores.json")["scores"] == trained.scores
    assert "not kept in workspace/points/version_0: Read-only" in capfd.readouterr().err


def test_results_of_two_evals_are_never_mixed_and_the_users_files_stay():
    add_parts("""
        class Draws:
            def visualize(self, batch, output, prediction):
                return {f"point_{int(index)}": "text" for index in batch["index"]}
    """)
    train(SHORT, "structure.visualizer=Draws")
    write("results/notes.txt", "mine")

    def files():
        return {file.as_posix(): file.read_bytes() for file in Path("results").rglob("*") if file.is_file()}

    labrig_("eval", RUN, "--visualize", f"{DEV}.dataset.size=3")
    before = files()
    assert "results/visualize/point_2.txt" in before
    with full_disk(100), pytest.raises(WriteError):
        labrig_("eval", RUN, "--visualize", f"{DEV}.dataset.size=5")
    assert files() == before
    labrig_("eval", RUN)
    assert sorted(path.name for path in Path("results").glob("[!.]*")) == ["notes.txt", "scores.json"]


@pytest.fixture
def two_runs():
    return {str(run): train(SHORT, f"seed={seed}").scores for seed, run in enumerate((RUN, OTHER))}


def test_several_runs_are_each_scored(two_runs, capfd):
    labrig_("eval", RUN, OTHER, "--json")
    assert json.loads(capfd.readouterr().out) == two_runs
    assert two_runs[str(RUN)] != two_runs[str(OTHER)]
    for run in (RUN, OTHER):
        assert read(f"results/{run.name}/scores.json") == read(run / "evals/0.json")
    assert json.loads(command("eval", RUN, OTHER, "--json", "-g", 2, "--device", "cpu").stdout) == two_runs


def test_the_table_shows_unlike_code_and_data_and_names_a_run_without_weights(capfd):
    train(SHORT)
    shutil.rmtree(train(SHORT).folder / "model")
    add_parts("EDITED = True")
    third = train(SHORT, f"{DEV}.dataset.size=9").folder.relative_to(Path.cwd())
    with pytest.raises(labrig.InputError, match=r"1 of 3 runs could not be scored:\n.*version_1"):
        labrig_("eval", RUN, OTHER, third)
    table = capfd.readouterr().out
    assert f"{RUN}  dev" in table and f"{third}  dev" in table
    assert f"the code in parts.py differs between {RUN} and {third}" in table
    assert f"the data of `dev` differs between {RUN} and {third}" in table


def test_no_command_reduces_several_runs_to_one(two_runs):
    with pytest.raises(InputError, match="takes one run"):
        labrig.load([RUN, OTHER])
    for words, message in [
        (["train", RUN, OTHER], "takes one run"),
        (["check", RUN / "config.yaml", OTHER], "takes one run"),
        (["export", RUN, OTHER], "takes one run"),
        (["sweep", RUN, OTHER, "seed=1,2"], "takes one run"),
        (["predict", RUN, OTHER], "takes one model"),
        (["predict", RUN / "model/final", OTHER / "model/final"], "takes one model"),
        (["eval", "points.yaml", "--resume", RUN, OTHER], "--resume takes one run"),
        (["eval", RUN, OTHER, "--version", 1], "would be scored in its place"),
    ]:
        with pytest.raises(labrig.InputError, match=message):
            labrig_(*words)


def test_a_null_ema_gives_the_raw_weights_to_every_command():
    raw = train(SHORT, "name=raw")
    averaged = train(SHORT, "train.ema=0.9")
    state = checkpoint(RUN / "model/final")
    write("raw.yaml", "train: {ema: null}")
    for experiment in (labrig.load("points.yaml", ["train.ema=null"]), labrig.load([RUN, "raw.yaml"])):
        assert same(experiment.evaluate().model.state_dict(), state["trained_model"])
    assert same(labrig.load("points.yaml").evaluate().model.state_dict(), averaged.model.state_dict())
    labrig_("predict", raw.folder, "train.ema=null", "--data", "dev", "-o", "raw.jsonl")
    labrig_("predict", RUN, "--data", "dev", "-o", "averaged.jsonl")
    labrig_("predict", RUN, "train.ema=null", "--data", "dev")
    assert lines() == lines("raw.jsonl") != lines("averaged.jsonl")
    del state["trained_model"]
    torch.save(state, RUN / "model/final")
    with pytest.raises(labrig.InputError, match="only one set of weights"):
        score(RUN, "train.ema=null")


def test_an_override_that_would_do_nothing_is_refused():
    test_set = "evaluation.data_loaders.test={dataset: {class: Points, size: 5}}"
    train(SHORT, test_set)
    for words in [
        ["eval", RUN, "train.ema=0.5"],
        ["eval", RUN, "train.scheduler.optimizer_args.lr=0.5"],
        ["eval", RUN, f"train.checkpoint.resume={RUN}/model/best"],
        ["eval", RUN, f"{DEV}.dataset.size=7"],
        ["eval", RUN, "validation.loss=true"],
        ["eval", RUN, "hooks=[Interrupt]"],
        ["predict", RUN, "validation.data_loaders.test={dataset: ^points}", "--data", "test"],
        ["predict", RUN, "device=cpu", "--data", "test"],
        ["export", RUN, "precision=bf16"],
        ["export", RUN / "model/final", "train.steps=5"],
    ]:
        with pytest.raises(labrig.InputError, match=f"`{words[2].partition('=')[0]}.*` has no effect here"):
            labrig_(*words)
    assert score("points.yaml", SHORT, test_set, "hooks=[]") == score(RUN)
    linked = [f"{DEV}.dataset.size=${{train.steps}}", "train.steps=7"]
    assert score(RUN, *linked, data="dev") == score(RUN, f"{DEV}.dataset.size=7", data="dev")


def test_a_split_keeps_its_members_after_its_folder_has_grown(capfd):
    add_parts("""
        class Files:
            def __init__(self, folder: Path):
                self.files = sorted(folder.iterdir())
            def __len__(self):
                return len(self.files)
            def __getitem__(self, index):
                number = int(self.files[index].stem)
                return {"x": torch.tensor([number / 10, 1.0]), "y": number % 2, "index": number, "id": number}
    """)
    for number in range(10, 50):
        write(f"files/{number}.txt", str(number))
    split = "{{class: SplitDataset, dataset: {{class: Files, folder: files}}, held_out: 0.25, part: {}}}"
    train(
        SHORT,
        f"train.data_loader.dataset={split.format('rest')}",
        f"{DEV}.dataset={split.format('held_out')}",
    )
    scores = score(RUN)
    labrig_("predict", RUN, "--data", "dev", "-o", "before.jsonl")
    for number in range(50, 70):
        write(f"files/{number}.txt", str(number))
    labrig_("predict", RUN, "--data", "dev")
    assert lines() == lines("before.jsonl") and score(RUN) == scores
    labrig_("eval", RUN, f"{DEV}.dataset.part=rest")
    data = read("results/scores.json")["made_from"]["data"]["evaluation.dev"]
    assert data["in_training"]["count"] == 30 and data["changed"]
    assert "the data of `dev` is not what the run was scored on" in capfd.readouterr().err


def test_classes_have_the_numbers_and_names_of_training_though_the_scored_folder_lacks_one(capfd):
    for folder, colours in (("train", ["blue", "lime", "red"]), ("dev", ["lime", "red"])):
        for colour in colours:
            Path(folder, colour).mkdir(parents=True)
            Image.new("RGB", (4, 4), colour).save(f"{folder}/{colour}/0.png")
    add_parts("""
        class Colours(nn.Linear):
            labrig_task = "classification"
            def __init__(self):
                super().__init__(3, 3)
            def forward(self, batch, training=True):
                logits = super().forward(batch["image"].mean((2, 3)))
                return (nn.functional.cross_entropy(logits, batch["label"]), logits) if training else logits
    """)
    write(
        "colours.yaml",
        """
        package: [./parts.py]
        define: [{name: images, class: ClassFolders, folder: train, processes: [NormalizeImage]}]
        structure: {builder: {model: Colours}}
        train:
          data_loader: {dataset: ^images, batch_size: 3}
          scheduler: {optimizer: Adam, optimizer_args: {lr: 0.3}}
          steps: 20
        validation: {data_loaders: {dev: {dataset: {base: images, folder: dev}}}}
        """,
    )
    trained = train(file="colours.yaml")
    shutil.rmtree("train")
    assert score(trained.folder) == trained.scores
    capfd.readouterr()
    labrig_("predict", trained.folder, "dev/red/0.png")
    assert json.loads(capfd.readouterr().out)["class"] == "red"


def test_saved_code_runs_in_spawned_workers_and_in_the_runs_directory(monkeypatch, tmp_path):
    add_parts("""
        import enum
        class Phase(enum.Enum):
            LATE = 1
        class Phased(Net):
            def get_extra_state(self):
                return Phase.LATE
            def set_extra_state(self, phase):
                assert phase is Phase.LATE
        class Scaled(Points):
            def __getitem__(self, index):
                sample = super().__getitem__(index)
                return sample | {"x": sample["x"] * float(Path("scale.txt").read_text())}
    """)
    write("scale.txt", "2")
    model = "structure.builder.model={class: Phased, width: 4}"
    trained = train(SHORT, model, f"{DEV}.dataset={{class: Scaled, size: 9}}")
    labrig_("predict", RUN, "--data", "dev")
    expected = lines()
    write("parts.py", Path("parts.py").read_text().replace("* float(Path", "* -float(Path"))
    today = labrig.load(RUN, code="current").evaluate()
    assert today.scores != trained.scores
    assert score(RUN, f"{DEV}={{num_workers: 1, start_method: spawn}}") == trained.scores
    repeated = train(file=RUN)
    assert labrig.load(repeated.folder, code="current").evaluate().scores == today.scores
    monkeypatch.chdir(tmp_path)
    labrig_("predict", trained.folder, "--data", "dev")
    assert lines() == expected


def test_predictions_keep_the_places_of_rows_that_have_no_sample():
    Image.new("RGB", (64, 32)).save("line.png")
    write("list.tsv", "line.png\t###\nline.png\ta\nline.png\t###\n")
    add_parts("""
        class AsPoints:
            def __call__(self, samples):
                return {"x": torch.zeros(len(samples), 2)}
    """)
    train(SHORT)
    loader = "{dataset: {class: ListedLines, annotations: list.tsv}, collect_fn: AsPoints}"
    labrig_("predict", RUN, f"evaluation.data_loaders.rows={loader}", "--data", "rows")
    assert [(line["index"], "skipped" in line) for line in lines()] == [(0, True), (1, False), (2, True)]


def test_a_hub_folder_is_not_taken_for_a_missing_run():
    write("hub/config.json", "{}")
    with pytest.raises(labrig.InputError, match="hub is the folder of a Hugging Face model"):
        labrig.load_model("hub")
