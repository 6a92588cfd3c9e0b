"""The recipes beyond detection, at toy sizes, on data made here."""

import json
import sys
from contextlib import chdir
from pathlib import Path

import cv2
import numpy as np
import pytest

import labrig
from tests.distributed.support import job, process_count, run, together
from tests.support import AUTO, FIXTURES, checkpoint, command, rows, same, saved, train, write
from tests.tasks.test_data import write_idx

pytestmark = pytest.mark.xdist_group("recipes")

SMALL = {
    "digits": ["load_root=.", "train.steps=12", "train.data_loader.batch_size=8"],
    "image_folders": [
        "load_root=.",
        "train.steps=12",
        "model.backbone=SlimBackbone",
        "model.classes=3",
        "train.data_loader.batch_size=4",
    ],
    "language": [
        "text.file=text.txt",
        "text.length=16",
        "train.steps=12",
        "structure.builder.model.width=16",
        "structure.visualizer.length=20",
    ],
    "flow": [
        "train.steps=12",
        "validation.data_loaders.draws.batch_size=500",
        "structure.visualizer.points=500",
    ],
    "gan": [
        "train.steps=12",
        "validation.data_loaders.draws.batch_size=500",
        "structure.visualizer.points=500",
    ],
}
OFTEN = ["train.model_saver.save_interval=3", "validation.interval=4", "logger.log_interval=5"]
# Forked after the imports, so that each kill costs no start-up.
KILLS = """
    import json, os, sys
    import torch._dynamo
    import labrig.api

    for file, overrides in json.loads(sys.argv[1]):
        for step in (5, 10):
            if not (child := os.fork()):
                os.environ["STOP_AT"] = str(step)
                labrig.load(file, overrides).train()
                os._exit(0)
            assert os.waitpid(child, 0)[1] == 9
"""


def make_data():
    rng = np.random.default_rng(0)
    Path("mnist").mkdir()
    write_idx("mnist/t10k-images-idx3-ubyte.gz", rng.integers(256, size=(60, 12, 12)))
    write_idx("mnist/t10k-labels-idx1-ubyte.gz", np.arange(60) % 10)
    for split in ("train", "val"):
        for channel, name in enumerate(["blue", "green", "red"]):
            (folder := Path("images", split, name)).mkdir(parents=True)
            for index in range(4):
                image = rng.integers(60, size=(20 + index, 30, 3), dtype=np.uint8)
                image[..., channel] += 180
                cv2.imwrite(str(folder / f"{index}.png"), image)
    write("text.txt", "the quick brown fox jumps over the lazy dog, café\n" * 40)


def settings(recipe):
    return [*SMALL[recipe], *OFTEN]


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    folder = tmp_path_factory.mktemp("recipes")
    with chdir(folder):
        make_data()
        files = {}
        for recipe in SMALL:
            text = f"import: [{recipe}]\npackage: [{FIXTURES / 'parts.py'}]\n"
            text += "hooks: [{class: Interrupt, name: SIGKILL}]"
            files[recipe] = str(write(f"killed_{recipe}.yaml", text))
            train(*settings(recipe), file=recipe)
        killed = [(files[recipe], [*settings(recipe), AUTO]) for recipe in SMALL]
        command(write("kills.py", KILLS), json.dumps(killed), program=[sys.executable])
        for file, overrides in killed:
            train(*overrides, file=file)
        together(2, *(job(f"shared_{recipe}", *settings(recipe), file=recipe) for recipe in SMALL))
    return folder


@pytest.fixture(autouse=True)
def inside(trained, monkeypatch):
    monkeypatch.chdir(trained)


def last_weights(name):
    return checkpoint(run(name) / "model" / ("best" if "language" in name else "final"))["model"]


@pytest.mark.parametrize("recipe", SMALL)
def test_kills_change_no_bit(recipe):
    assert len(json.loads((run(f"killed_{recipe}") / "run.json").read_text())["resumed"]) == 2
    assert same(last_weights(recipe), last_weights(f"killed_{recipe}"))
    assert rows(run(recipe)) == rows(run(f"killed_{recipe}"))


@pytest.mark.parametrize("recipe", SMALL)
def test_two_processes_give_rows_with_the_same_keys_and_a_report(recipe):
    assert process_count(f"shared_{recipe}") == 2
    alone, shared = rows(run(recipe)), rows(run(f"shared_{recipe}"))
    assert [row.keys() for row in alone] == [row.keys() for row in shared]
    assert None not in [value for row in shared for value in row.values()]
    assert "data:image/" in (run(f"shared_{recipe}") / "report.html").read_text()
    if recipe == "language":  # it alone has no BatchNorm and draws nothing in its step
        assert [row["loss"] for row in shared] == pytest.approx([row["loss"] for row in alone], rel=1e-3)


def test_a_classifier_shows_its_classes_and_worst_mistakes():
    result = labrig.load(run("digits")).evaluate(result_dir="scored", visualize=True)
    classes = result.breakdowns["held_out"]
    right = sum(row["recall"] * row["samples"] for row in classes.values())
    assert list(classes) == list("0123456789") and right / 12 == pytest.approx(
        result.scores["held_out"]["accuracy"]
    )
    assert len(list(Path("scored/worst").iterdir())) == 12 - round(right) > 0
    assert {"confusion_matrix.png", "worst_mistakes.png"} <= {one.name for one in result.pictures.iterdir()}


def test_classes_are_numbered_by_their_names_and_an_unknown_one_is_refused():
    reordered = labrig.load(run("image_folders"), ["val_data.classes=[red, green, blue]"]).evaluate()
    assert reordered.scores == labrig.load(run("image_folders")).evaluate().scores
    with pytest.raises(labrig.InputError, match="the model has 3 classes and the dataset 4"):
        labrig.load(run("image_folders"), ["val_data.classes=[blue, green, red, teal]"]).evaluate()


def test_a_language_model_keeps_its_best_and_writes_at_each_validation():
    assert saved(run("language")) == ["best"]
    texts = sorted(one.parent.name for one in run("language").glob("visualize/*/sample.txt"))
    assert texts == ["step_12", "step_4", "step_8"]
    *_, dev, test = [row for row in rows(run("language")) if row["split"] != "train"]
    assert (dev["split"], test["split"], test["checkpoint"]) == ("dev", "test", "best")
    assert dev["perplexity"] == pytest.approx(np.exp(dev["loss"]))
    assert dev["sequence_loss"] == pytest.approx(dev["loss"] * 203 / 13)  # of 204 bytes, in windows of 16
    assert dev["character_loss"] == pytest.approx(dev["loss"] * 203 / 199)  # each é is two

    command("train", run("language"), "--sample", "structure.visualizer.prompt=the q")
    assert (run("language") / "sample/visualize/sample.txt").read_text().startswith("the q")


def test_a_flow_learns_its_density_on_an_even_timetable():
    small = ["train.steps=300", "train.data_loader.batch_size=128", "structure.builder.model.width=32"]
    result = train(
        "name=longer", "target.frequency=0.7", *small, "structure.visualizer.points=500", file="flow"
    )
    assert result.scores["draws"]["ess"] > 0.6 > rows(result.folder, "draws")[0]["ess"]
    assert abs(result.scores["draws"]["log_mass"]) < 0.1
    assert [row["step"] for row in rows(result.folder, "draws")] == list(range(30, 301, 30))
    assert len(list(result.folder.glob("visualize/*/density.png"))) == 5
    assert len(list(result.folder.glob("model/model_*"))) == 4
