"""Classifying image files with a user's own model and dataset, by the examples of docs/predicting.md."""

from pathlib import Path

import cv2
import numpy as np
import pytest

import labrig
from tests.inference.support import labrig_, records
from tests.support import write
from tests.test_docs import blocks, save_files

IMPORTS = "import numpy as np\nimport PIL.Image\nimport torch\n\n"
# This continues the page's class Digits.
REST_OF_PARTS = """
    def __len__(self):
        return 2

    def __getitem__(self, index):
        return self.read_input(f"scans/{index}.png"), index


class Fewer(Digits):
    classes = ["a"]


class Net(torch.nn.Sequential):
    def __init__(self):
        super().__init__(torch.nn.Conv2d(1, 10, 28), torch.nn.Flatten())
"""
EXPERIMENT = """
    package: [./digits_parts.py]
    structure: {builder: {model: Net, loss: CrossEntropyLoss}}
    train:
      data_loader: {dataset: Digits, batch_size: 2}
      scheduler: {optimizer: SGD, optimizer_args: {lr: 0.02}}
      steps: 20
"""
SCANS = [str(Path("scans", name)) for name in ("0.png", "1.png")]


@pytest.fixture
def run(tmp_path, monkeypatch):
    """The folder of a run that has learnt that scans/0.png is a zero and scans/1.png a one."""
    monkeypatch.chdir(tmp_path)
    Path("scans").mkdir()
    for file, pixels in zip(SCANS, np.random.default_rng(0).integers(256, size=(2, 28, 28)), strict=True):
        cv2.imwrite(file, pixels.astype(np.uint8))
    (digits,) = [text for text in blocks("predicting.md", "python") if text.startswith("class Digits")]
    write("digits_parts.py", IMPORTS + digits + REST_OF_PARTS)
    return labrig.load(write("experiment.yaml", EXPERIMENT)).train().folder


def predict(*words):
    labrig_("predict", *words, "-o", "predictions.jsonl")
    return records()


def test_read_input_gets_the_images_of_folders_and_patterns_and_a_bad_one_costs_no_other_result(run):
    results = predict(run, "scans/*.png", "task=classification")
    assert [(result["input"], result["class"]) for result in results] == [
        (SCANS[0], "zero"),
        (SCANS[1], "one"),
    ]
    Path("predictions.jsonl").unlink()
    write("scans/0_bad.png", "no image")
    write("scans/notes.txt", "no image")
    complaint = r"2 of 4 images .*\n.*0_bad.png: UnidentifiedImageError.*\n  no//path\?: FileNotFoundError"
    with pytest.raises(labrig.InputError, match=complaint):
        predict(run, "scans", "no//path?", "task=classification")
    assert records() == results


def test_a_grey_model_is_told_of_three_channels_and_takes_the_pages_grey_process(run):
    with pytest.raises(labrig.InputError, match=r"(?s)shape \(3, 28, 28\).*3 channels \(BGR\)"):
        predict(run, "scans", "task={class: classification, processes: [NormalizeImage]}")
    save_files("predicting.md")
    expected = predict(run, "scans", "task=classification")
    for result, row in zip(predict("grey.yaml", "scans", "--resume", run), expected, strict=True):
        assert result["probabilities"] == pytest.approx(row["probabilities"], abs=1e-5)


def test_a_loaders_samples_get_the_class_names_of_their_dataset_or_of_the_task(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    write(
        "shades.py",
        """
        import torch

        class Shades(list):
            classes = ["dark", "light"]

            def __init__(self):
                super().__init__({"image": torch.full((3, 16, 16), n / 1), "label": n} for n in [0, 1] * 2)
        """,
    )
    experiment = """
        package: [./shades.py]
        structure: {builder: {model: {class: ClassifierModel, backbone: PlainBackbone, classes: 2}}}
        train: {data_loader: {dataset: Shades, batch_size: 4}, scheduler: {optimizer: SGD}, steps: 1}
        validation: {data_loaders: {dev: {dataset: {class: JoinedDataset, datasets: [Shades, Shades]}}}}
    """
    run = labrig.load(write("shades.yaml", experiment)).train().folder
    for words, names in (
        ([], ["dark", "light"]),
        (["task={class: classification, classes: [night, day]}"], ["night", "day"]),
        (["task={class: classification, classes: [a, b, c]}"], ["0", "1"]),
    ):
        results = predict(run, "--data", "dev", *words)
        assert [result["class"] for result in results] == [names[np.argmax(row["output"])] for row in results]
    assert capsys.readouterr().err.count("the model has 2 classes and `classes` names 3") == 1


def test_a_wrong_number_of_class_names_is_blamed_on_their_source(run):
    with pytest.raises(labrig.InputError, match=r"has 10 classes, but `task\.classes` names 2"):
        predict(run, "scans", "task={class: classification, classes: [a, b]}")
    results = predict(run, "scans", "task=classification", "train.data_loader.dataset=Fewer")
    assert results == predict(run, "scans", "task=classification")
    (run / "data.npz").unlink()  # Without its record of the training data, a run has only today's names.
    with pytest.raises(labrig.InputError, match="has 10 classes, but the dataset names 1"):
        predict(run, "scans", "task=classification", "train.data_loader.dataset=Fewer")
