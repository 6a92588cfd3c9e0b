import json
from contextlib import nullcontext
from pathlib import Path

import cv2
import numpy as np
import pytest
import torch
from safetensors import safe_open

import labrig
from experiment.distributed.group import Group
from experiment.workflows import predict
from structure.detection.reading_order import reading_order
from tests.inference.support import labrig_, records, tiny_digits, tiny_language
from tests.support import ROOT, RUN, add_parts, command, train, variant

SHORT = "train.epochs=1", "points.size=16"
INDICES = """
    class Indices:
        def represent(self, batch, pred):
            return {"which": batch["index"], "logits": pred}
"""


def outputs(key):
    return [one["output"][key] for one in records()]


def test_each_sample_comes_once_and_in_order_however_the_loader_draws_and_on_any_number_of_processes(project):
    add_parts(INDICES)
    file = variant("""
        structure: {representer: Indices, measurer: null, builder: {model: {dropout: 0.5, norm: true}}}
        train: {ema: 0.5}
        validation: {data_loaders: {dev: {shuffle: true, drop_last: true}}}
    """)
    result = train(*SHORT, file=file)
    labrig_("predict", result.folder, "--data", "dev")
    assert [one["index"] for one in records()] == outputs("which") == list(range(101))
    command("predict", result.checkpoint, "--data", "dev", "-g", "2", "-o", "two.jsonl")
    assert records("two.jsonl") == records()


def test_a_stream_that_splits_itself_by_rank_is_refused_on_several_processes(project, monkeypatch):
    add_parts("""
        class Halves(torch.utils.data.IterableDataset):
            def __iter__(self):
                return ({"x": x} for x in torch.ones(8, 2)[torch.distributed.get_rank() :: 2])
    """)
    train(*SHORT)
    new = "evaluation.data_loaders.new={dataset: Halves, split_stream: by_rank}"
    # As the first of two, without the seconds that starting them takes.
    monkeypatch.setattr(predict, "join_group", lambda _: nullcontext((Group(0, 2), torch.device("cpu"))))
    monkeypatch.setattr(torch.distributed, "barrier", lambda _: None)
    with pytest.raises(labrig.InputError, match="use -g 1"):
        labrig_("predict", RUN, "--data", "new", new)


def test_data_without_targets_gives_the_models_own_outputs(project):
    labrig_("new", "first")
    result = train("train.epochs=1", "spirals.size=32", file="first/experiment.yaml")
    add_parts("""
        class Bare(torch.utils.data.IterableDataset):
            def __iter__(self):
                return iter(torch.arange(10.0).view(5, 2))
    """)
    new = "evaluation.data_loaders.new={dataset: 'parts.py:Bare', batch_size: 2}"
    labrig_("predict", result.folder, "--data", "new", new)
    found = torch.tensor([one["output"] for one in records()])
    torch.testing.assert_close(found, result.module(torch.arange(10.0).view(5, 2)))


def test_an_onnx_file_takes_an_input_with_or_without_its_target_whichever_it_was_exported_from(project):
    labrig_("new", "first")
    add_parts("""
        class Bare(torch.utils.data.TensorDataset):
            def __init__(self):
                super().__init__(torch.arange(10.0).view(5, 2))

            def __getitem__(self, index):
                return self.tensors[0][index]
    """)
    run = train("train.epochs=1", "spirals.size=32", file="first/experiment.yaml").folder
    bare = "evaluation.data_loaders.bare={dataset: 'parts.py:Bare', batch_size: 2}"
    for exported_from, loader in (("dev", "bare"), ("bare", "dev")):
        labrig_("export", run, bare, "--data", exported_from, "-o", "model.onnx")
        labrig_("predict", run, bare, "--data", loader)
        expected = np.array([record["output"] for record in records()])
        labrig_("predict", run, bare, "--data", loader, "--resume", "model.onnx")
        assert np.array([record["output"] for record in records()]) == pytest.approx(expected, abs=1e-4)


def predict_with(expression, *flags):
    add_parts(f"""
        class Own:
            def represent(self, batch, pred):
                return {expression}
    """)
    train(*SHORT)
    labrig_("predict", RUN, "--data", "dev", "structure.representer=Own", *flags)


@pytest.mark.parametrize(
    ("expression", "second"),
    [
        ("[f'é{int(one)}' for one in batch['index']]", "é1"),
        ("[batch['index'], batch['index'] * 2]", [1, 2]),
        ("(batch['index'].bfloat16(), [torch.ones(int(one) % 3) for one in batch['index']])", [1, [1]]),
        ("np.log(batch['index'].numpy()[:, None] - np.array([1.0, 0]))", [None, 0]),
    ],
)
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_an_output_is_cut_into_its_samples(project, expression, second):
    predict_with(expression)
    assert records()[1] == {"index": 1, "output": second}


@pytest.mark.parametrize(
    ("expression", "complaint"),
    [
        ("{'mean': pred.mean(0)}", r"`mean` has the shape \(2,\), with no row for each of 8"),
        ("[pred] * 8", "either could be the samples"),
        ("[object() for _ in pred]", "holds a object"),
    ],
)
def test_an_output_that_cannot_be_cut_is_refused_and_the_earlier_file_is_kept(project, expression, complaint):
    Path("predictions.jsonl").write_text("earlier")
    with pytest.raises(labrig.InputError, match=complaint):
        predict_with(expression)
    assert [file.read_text() for file in Path().glob("*predictions*")] == ["earlier"]


def test_an_output_that_has_as_many_rows_as_every_batch_by_chance_is_refused(project):
    with pytest.raises(labrig.InputError, match=r"shape \(2, 3\), with no row for each of 3"):
        predict_with("pred.T", "-b", "2")


def test_a_users_model_reads_its_own_inputs_and_writes_its_own_records(project, capsys):
    add_parts("""
        class Reading(Net):
            def read_input(self, text):
                return {"x": torch.tensor([float(one) for one in text.split(",")])}

            def records(self, batch, output):
                return [{"first": row[0]} for row in output]
    """)
    model = train(*SHORT, "structure.builder.model={class: Reading, width: 4}").model
    capsys.readouterr()
    with pytest.raises(labrig.InputError, match=r"1 of 2 inputs .*\n  what: ValueError: .* \(parts.py:\d+\)"):
        labrig_("predict", RUN, "what", "1,2")
    assert json.loads(capsys.readouterr().out)["input"] == "1,2"
    labrig_("predict", RUN, "1,2")
    expected = model({"x": torch.tensor([[1.0, 2]])}, training=False)[0, 0].item()
    assert json.loads(capsys.readouterr().out) == {"input": "1,2", "first": expected}


def test_what_would_do_nothing_is_refused(project):
    train(*SHORT)
    for words, complaint in {
        "": r"name a loader with --data \(dev\)",
        "page.png": "read_input",
        "--data deb": "did you mean `dev`",
        "--data dev page.png": "not both",
        "--data dev --json": "only for text detectors",
        "--data dev -o out.csv": "ends in .jsonl",
        "--data dev --resume model.pt2": "could run any code",
        "-g 2": "goes with --data",
    }.items():
        Path("model.pt2").touch()
        with pytest.raises(labrig.InputError, match=complaint):
            labrig_("predict", RUN, *words.split())
    with pytest.raises(labrig.InputError, match="there is no run folder"):
        labrig_("predict", "gone", "--resume", "model.onnx")


def test_a_classifier_names_the_class_of_an_image_file_as_it_does_for_its_loader(project):
    run = labrig.load(tiny_digits()).train().folder
    labrig_("predict", run, "--data", "all")
    first = records()[0]
    cv2.imwrite("large.png", cv2.imread("digit.png").repeat(4, 0).repeat(4, 1))
    Path("bad.png").write_text("no image")
    with pytest.raises(labrig.InputError, match=r"1 of 3 images .*\n.*bad.png"):
        labrig_("predict", run, "digit.png", "bad.png", "large.png", "-o", "files.jsonl")
    expected = dict(zip("abcdefghij", torch.tensor(first["output"]).softmax(0).tolist(), strict=True))
    assert [one["filename"] for one in records("files.jsonl")] == ["digit.png", "large.png"]
    for one in records("files.jsonl"):
        assert one["probabilities"] == pytest.approx(expected, abs=1e-6)
        assert one["class"] == first["class"] == max(expected, key=expected.get)
    Path("a.pdf").write_text("%PDF-")
    with pytest.raises(labrig.InputError, match="is a PDF"):
        labrig_("predict", run, "a.pdf")
    labrig_("export", run, "-o", "model.safetensors")
    with safe_open("model.safetensors", "pt") as file:
        told = json.loads(file.metadata()["labrig_model"])["preparation"]
    assert (told["width"], told["height"], told["channels"], told["std"]) == (8, 8, "BGR", [255] * 3)
    Path("images").unlink()
    with pytest.raises(labrig.InputError, match=r"size of the model's images is unknown.*processes"):
        labrig_("predict", run, "large.png")
    task = "task={class: classification, processes: [{class: ResizeToFill, size: [8, 8]}, NormalizeImage]}"
    labrig_("predict", run, "large.png", task, "-o", "files.jsonl")
    assert records("files.jsonl")[0]["class"] == first["class"]


def test_a_language_model_goes_on_from_a_prompt_and_its_large_outputs_lie_beside_the_lines(project):
    result = labrig.load(tiny_language()).train()
    labrig_("predict", result.folder, "x = y", "--length", "1", "--temperature", "0", "-o", "text.jsonl")
    best = result.model({"tokens": torch.tensor([list(b"x = y")])}, training=False)[0, -1].argmax()
    assert records("text.jsonl") == [
        {"prompt": "x = y", "continuation": bytes([best]).decode(errors="replace")}
    ]
    for prompt in ("digits", "a=b"):
        with pytest.raises(labrig.InputError, match="give it with --prompt"):
            labrig_("predict", result.folder, prompt, "--length", "1")

    for loader, count in {"dev": 4, "test": 2}.items():  # the second leaves none of the first's files
        labrig_("predict", result.folder, "--data", loader)
        assert len(records()) == len(list(Path("predictions_arrays").iterdir())) == count
    tokens = torch.tensor([list(Path("text.txt").read_bytes()[646:666])])
    expected = result.model({"tokens": tokens}, training=False)[0].detach()
    assert np.load(records()[0]["output"]["npy"]) == pytest.approx(expected.numpy(), abs=1e-5)
    Path("predictions_arrays/mine.txt").touch()
    with pytest.raises(labrig.InputError, match="holds other files"):
        labrig_("predict", result.folder, "--data", "dev")


def test_a_detector_gives_the_regions_that_eval_writes_in_reading_order_from_its_onnx_too(project, capsys):
    stored = ROOT / "tests/stored/format_1"
    words = stored / "detector.yaml", "--resume", stored / "detector/checkpoint", "unseen_data.size=2"
    labrig_("eval", *words)
    (loader,) = json.loads(Path("results/scores.json").read_text())["scores"]
    labrig_("predict", *words, "--data", loader)
    assert len(records()) == 2
    for one in records():
        rows = np.loadtxt(f"results/res_{Path(one['filename']).stem}.txt", delimiter=",", ndmin=2)
        found = [[*np.ravel(region["points"]), region["score"]] for region in one["regions"]]
        order = reading_order(rows[:, :8].reshape(-1, 4, 2))
        assert order != sorted(order) and np.array(found) == pytest.approx(rows[order], abs=1e-4)
    expected = [region["points"] for one in records() for region in one["regions"]]
    labrig_("predict", words[0], words[-1], "--data", loader, "--resume", stored / "detector/model.onnx")
    assert [region["points"] for one in records() for region in one["regions"]] == expected
    for file in ("model.onnx", "model.safetensors"):
        labrig_(
            "predict",
            words[0],
            stored / "detector/page.png",
            "--resume",
            stored / "detector" / file,
            "--thresh",
            "0.2",
        )
        assert "`thresh` 0.4, not 0.2" in capsys.readouterr().err


def test_a_long_text_in_the_models_place_is_no_model(project):
    with pytest.raises(labrig.InputError, match="there is no model"):
        labrig_("predict", "word " * 100)
