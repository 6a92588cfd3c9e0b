"""Which task a model has, and how its images are prepared. No name decides either, and nothing is dropped."""

import json
import sys
from pathlib import Path

import cv2
import onnx
import pytest
import torch

import labrig
from experiment.config import ExperimentConfig
from experiment.inference.exported import ExportedFile
from experiment.tasks.detection.exporting import detector_graph
from tests.inference.support import copy_stored_models, labrig_, records
from tests.recognition.colours import write_detector, write_recognizer
from tests.support import ROOT, RUN, add_parts, checkpoint, train, write

STORED = ROOT / "tests/stored"
SHORT = "train.epochs=1", "points.size=16"
READING = """
    class Reading(Net):
        def read_input(self, text):
            return {"x": torch.tensor([float(text), 0])}
"""
OWN = """
    from pathlib import Path

    import cv2
    import torch

    from data.classification.dataset import collate
    from data.classification.folders import ClassFolders
    from data.dataset import ProcessedDataset
    from data.detection.augment import AugmentDetectionData
    from data.detection.rendered import RenderedWords
    from data.processes.normalize import NormalizeImage
    from structure.detection.model import SegDetectorModel
    from structure.language.model import ByteTransformer
    from structure.recognition.decoding import Reading
    from structure.recognition.representer import CTCRepresenter

    FILES = ["colours/blue/0.png", "colours/red/0.png"]


    class Invert:
        def __call__(self, sample):
            return sample | {"image": 255 - sample["image"]}


    class Tensors:
        def __len__(self):
            return 2

        def __getitem__(self, index):
            return {"image": torch.from_numpy(cv2.imread(FILES[index])).permute(2, 0, 1) / 99, "label": index}


    class ReadingTensors(Tensors):
        classes = ("cold", "warm")

        def read_input(self, path):
            return self[FILES.index(path)]


    class Listed(ProcessedDataset):
        classes = ("blue", "red")
        collate = staticmethod(collate)

        def __len__(self):
            return 2

        def load(self, index):
            file = FILES[index]
            return {"image": cv2.imread(file), "label": index, "classes": self.classes, "filename": file}


    class Wrapping:
        collate = staticmethod(collate)

        def __init__(self, inner):
            self.inner = inner

        def __len__(self):
            return 2

        def __getitem__(self, index):
            return self.inner[index]


    class AddingFolders(ClassFolders):
        def __init__(self, folder: Path, processes: list = ()):
            super().__init__(folder, [Invert(), NormalizeImage()])


    class InvertingFolders(ClassFolders):
        def load(self, index):
            return Invert()(super().load(index))


    class InvertingWords(RenderedWords):
        def __getitem__(self, index):
            sample = super().__getitem__(index)
            return sample | {"image": -sample["image"]}


    class Dimming(NormalizeImage):
        def apply_uint8(self, sample):
            return super().apply_uint8(sample | {"image": sample["image"] // 2 + 60})


    class Cropping(AugmentDetectionData):
        def compose(self, sample):
            return super().compose(sample | {"image": sample["image"][:96]})


    class Doubting(SegDetectorModel):
        def forward(self, batch, training=True):
            return super().forward(batch, training) / 2


    class Shouting(CTCRepresenter):
        def represent(self, batch, pred):
            return [Reading(text.upper(), score) for text, score in super().represent(batch, pred)]


    class Spelling:
        def represent(self, batch, pred):
            return ["-".join(text) for text, _ in CTCRepresenter().represent(batch, pred)]


    class Counting:
        def represent(self, batch, pred):
            return pred["frames"].tolist()


    class Chatty(ByteTransformer):
        def generate(self):
            raise AssertionError("this is not transformers' method")
"""
ANSWERS = json.loads((STORED / "exports/answers.json").read_text())["records"]


@pytest.fixture
def stored(tmp_path, monkeypatch):
    """A folder with the stored models of each task, and the user's classes above in own.py."""
    monkeypatch.chdir(tmp_path)
    copy_stored_models()
    write("own.py", OWN)


def changed(name, text=""):
    """The words for a stored model whose experiment has the user's classes and these changes."""
    return (
        write("changed.yaml", f"import: [{name}.yaml]\npackage: [./own.py]\n{text}"),
        "--resume",
        f"{name}.checkpoint",
    )


def predict(*words):
    labrig_("predict", *words, "-o", "out.jsonl")
    return records("out.jsonl")


def on_dataset(dataset):
    return f"validation: {{data_loaders: {{dev: {{dataset: {dataset}}}}}}}"


@pytest.mark.parametrize(
    "name", ["ClassFolders", "QuadMeasurer", "CTCRecognizer", "TokenWindows", "MyForCausalLM"]
)
def test_a_dataset_or_a_tag_that_is_called_like_a_built_in_changes_nothing(project, name):
    add_parts(READING)
    add_parts(f"class {name}(Points): pass")
    result = train(
        *SHORT,
        "structure.builder.model={class: Reading, width: 4}",
        f"points.class={name}",
        "points.size=16",
        f"tag={name}",
    )
    expected = result.model({"x": torch.tensor([[3.0, 0]])}, training=False)[0].tolist()
    for model in (result.folder, result.checkpoint):
        assert predict(model, "3") == [{"input": "3", "output": pytest.approx(expected)}]


def test_a_text_that_quotes_the_builders_key_does_not_choose_the_format(project, monkeypatch):
    train(*SHORT, "cmd={note: 'call: keywords'}")
    outputs = []
    monkeypatch.setattr("labrig.commands.export.export_file", lambda _, output: outputs.append(output.name))
    labrig_("export", RUN)
    assert outputs == ["model.onnx"]


def test_components_that_disagree_or_say_nothing_stop_and_name_the_key(stored):
    words = changed("classifier", "structure: {representer: CTCRepresenter}")
    with pytest.raises(
        labrig.InputError, match=r"CTCRepresenter is for `recognition`, and ClassifierModel .*`task`"
    ):
        predict(*words, "page.png")
    with pytest.raises(labrig.InputError, match="name its task with the key `task`"):
        predict(*changed("general"), "page.png")


@pytest.mark.parametrize(
    "dataset",
    [
        "{class: Listed, processes: [Invert, NormalizeImage]}",
        "{class: AddingFolders, folder: colours}",
        "{class: Wrapping, inner: ^colours}",
        "ReadingTensors",
    ],
)
def test_a_classifier_on_the_users_dataset_sees_a_file_as_its_loader_does(stored, dataset):
    words = changed("classifier", on_dataset(dataset))
    expected = predict(*words, "--data", "dev")
    results = predict(*words, "colours/blue/0.png", "colours/red/0.png")
    names = ["cold", "warm"] if "Tensors" in dataset else ["blue", "red"]
    for result, row in zip(results, expected, strict=True):
        probabilities = torch.tensor(row["output"]).softmax(0).tolist()
        assert result["probabilities"] == pytest.approx(
            dict(zip(names, probabilities, strict=True)), abs=1e-5
        )


@pytest.mark.parametrize(
    ("dataset", "complaint"),
    [
        ("Tensors", "no `processes`"),
        (
            "{class: InvertingFolders, folder: colours, processes: [NormalizeImage]}",
            "InvertingFolders changes an image",
        ),
    ],
)
def test_a_preparation_that_is_hidden_in_code_is_refused_until_the_task_declares_it(
    stored, dataset, complaint
):
    with pytest.raises(labrig.InputError, match=f"{complaint}.*`task: "):
        predict(*changed("classifier", on_dataset(dataset)), "colours/red/0.png")
    processes = "[{class: ResizeToFill, size: [8, 8]}, NormalizeImage]"
    task = f"task: {{class: ImageClassification, classes: [blue, red], processes: {processes}}}"
    words = changed("classifier", f"{on_dataset(dataset)}\n{task}")
    expected = ANSWERS["classifier.yaml page.png colours/red/0.png --resume classifier.checkpoint"][1]
    assert predict(*words, "colours/red/0.png")[0]["probabilities"] == pytest.approx(
        expected["probabilities"], abs=1e-5
    )
    labrig_("export", *words, "-o", "new.safetensors")
    facts = ExportedFile(Path("new.safetensors")).facts
    assert (facts["task"], facts["classes"], facts["preparation"]["width"]) == (
        "classification",
        ["blue", "red"],
        8,
    )


def test_a_subclass_of_the_byte_model_is_a_language_model_whatever_its_methods_are_called(stored):
    words = changed(
        "bytes", "structure: {builder: {model: {class: Chatty, context: 16, width: 8, layers: 1, heads: 2}}}"
    )
    line = "not --length 12 --temperature 0"
    assert predict(*words, *line.split()) == ANSWERS[f"bytes.yaml {line} --resume bytes.checkpoint"]


def detector(text, **options):
    return labrig.Predictor(
        changed("detector", text)[0], {"evaluation.resume": "detector.checkpoint"}, rescale=False, **options
    )


def with_processes(name, processes):
    return f"define: [{{name: {name}, base: {name}, processes: {processes}}}]\n"


def test_without_validation_a_detector_keeps_a_subclass_of_its_normalisation_and_refuses_other_processes(
    stored,
):
    page, only_training = cv2.imread("page.png"), "validation: null\n"
    dimming = detector(only_training + with_processes("train_data", "[ColorJitter, Dimming]"), short_side=128)
    plain = detector(only_training + with_processes("train_data", "[NormalizeImage]"), short_side=128)
    resized = cv2.resize(page, plain.detector.size_for(*page.shape[1::-1]))
    assert dimming(resized) == plain(resized // 2 + 60) != plain(resized)
    with pytest.raises(labrig.InputError, match=r"training's Invert is only augmentation.*`task: "):
        detector(only_training + with_processes("train_data", "[Invert, NormalizeImage]"))


def test_a_detector_refuses_to_drop_what_a_subclass_does(stored):
    with pytest.raises(labrig.InputError, match="would replace Cropping"):
        detector(with_processes("unseen_data", "[Cropping, NormalizeImage]"), short_side=128)
    with pytest.raises(labrig.InputError, match="InvertingWords changes an image"):
        detector("define: [{name: unseen_data, class: InvertingWords, size: 1, processes: [NormalizeImage]}]")


def test_a_checkpoint_alone_knows_a_built_in_task_that_has_its_name_under_class(stored):
    config = ExperimentConfig(changed("reader", "task: {class: recognition}")[0]).yaml()
    torch.save(checkpoint("reader.checkpoint") | {"config": config}, "new.checkpoint")
    assert predict("new.checkpoint", "line.png")[0]["text"] == ANSWERS["reader.onnx line.png"][0]["text"]


def test_the_users_namesake_of_a_built_in_process_is_run_and_never_replaced_by_it(stored):
    expected = detector("")("page.png")
    write(
        "namesake.py",
        "from own import Invert\n\nclass MakeBorderMap(Invert):\n    def __init__(self, **_): pass\nclass "
        "ColorJitter(Invert): pass",
    )
    inverted = 255 - cv2.imread("page.png")
    for name in ("MakeBorderMap", "ColorJitter"):
        processes = with_processes("unseen_data", f"[{name}, MakeICDARData, NormalizeImage]")
        text = f"import: [detector.yaml]\npackage: [./namesake.py]\ntrain: null\n{processes}"
        experiment = write("namesake.yaml", text)
        assert (
            labrig.Predictor(experiment, {"evaluation.resume": "detector.checkpoint"}, rescale=False)(
                inverted
            )
            == expected
            != []
        )
        labrig_("export", experiment, "--resume", "detector.checkpoint", "-o", "new.safetensors")
        config = ExperimentConfig(experiment).yaml()
        torch.save(checkpoint("detector.checkpoint") | {"config": config}, "new.checkpoint")
        for file in ("new.safetensors", "new.checkpoint"):
            with pytest.raises(
                labrig.InputError, match=f"needs more than labrig's built-in components.*{name}"
            ):
                labrig.Predictor(file)


def test_a_detectors_graph_is_its_whole_forward(stored):
    model = labrig.load_model("detector.checkpoint", changed("detector")[0])
    doubting = sys.modules["own"].Doubting(model.backbone, model.decoder).eval()
    (inputs, outputs), *_ = (graph := detector_graph(doubting, is_onnx=True)).examples
    expected = model(inputs, training=False) / 2
    torch.testing.assert_close([graph.module(inputs["image"]), outputs["probability"]], [expected] * 2)


def test_a_recogniser_passes_a_line_through_validations_processes_and_the_representer(stored):
    (expected,) = ANSWERS["reader.onnx line.png"]
    cv2.imwrite("inverted.png", 255 - cv2.imread("line.png"))
    words = changed(
        "reader", with_processes("lines", "[Invert, WearLine]") + "structure: {representer: Shouting}"
    )
    for weights in ("reader.checkpoint", "reader.onnx"):
        (result,) = predict(*words[:2], weights, "inverted.png")
        assert result["text"] == expected["text"].upper() != expected["text"]
        assert result["score"] == pytest.approx(expected["score"], abs=1e-4)
    labrig_("export", *words, "-o", "new.onnx")
    with pytest.raises(labrig.InputError, match=r"needs more than .* pass through .*Invert"):
        predict("new.onnx", "inverted.png")
    exported = onnx.load("new.onnx")
    (entry,) = [entry for entry in exported.metadata_props if entry.key == "labrig_model"]
    entry.value = json.dumps(json.loads(entry.value) | {"processes": []})  # This saves a second export.
    onnx.save(exported, "new.onnx")
    with pytest.raises(labrig.InputError, match=r"needs more than .* decoded by Shouting"):
        predict("new.onnx", "line.png")


def test_a_recogniser_is_never_decoded_without_its_own_representer(stored):
    (expected,) = ANSWERS["reader.onnx line.png"]
    with pytest.raises(labrig.InputError, match=r"Counting must give a text.*`structure.representer`"):
        predict(*changed("reader", "structure: {representer: Counting}"), "line.png")
    words = changed("reader", "structure: {representer: Spelling}")
    (result,) = predict(*words, "line.png")
    assert result["text"] == "-".join(expected["text"])
    assert result["score"] == pytest.approx(expected["score"], abs=1e-4)
    labrig_("export", *words, "structure.representer=CTCRepresenter", "-o", "plain.safetensors")
    (result,) = predict(*words, "line.png", "structure.representer=CTCRepresenter")
    assert result["text"] == expected["text"]


def test_a_file_is_known_by_its_metadata_and_its_outputs_and_not_by_words_in_it(stored):
    model = onnx.load("detector.onnx")
    model.doc_string = "goes with a labrig_recognizer, and is no labrig_model"
    onnx.save(model, "noted.onnx")
    labrig_("predict", "noted.onnx", "page.png")
    assert Path("demo_results/res_page.txt").read_text()

    for write_model in (write_detector, write_recognizer):  # These give logits in place of probabilities.
        model = onnx.load(write_model("logits.onnx"))
        last_node = model.graph.node[-1]
        last_node.CopyFrom(onnx.helper.make_node("Identity", last_node.input, last_node.output))
        onnx.save(model, "logits.onnx")
        with pytest.raises(labrig.InputError, match="neither labrig's export nor a PaddleOCR"):
            labrig_("predict", "logits.onnx", "page.png")


@pytest.mark.parametrize("suffix", [".onnx", ".safetensors"])
def test_a_file_that_is_cut_short_or_empty_gets_a_message(stored, suffix):
    for length in (0, 1, 9, 500):
        Path(f"cut{suffix}").write_bytes(Path(f"detector{suffix}").read_bytes()[:length])
        with pytest.raises(labrig.InputError, match=f"cannot (run|read) cut{suffix}"):
            labrig_("predict", f"cut{suffix}", "page.png")
