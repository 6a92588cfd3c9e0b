import json
import re
from pathlib import Path
from unittest.mock import Mock

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

import labrig
from experiment.inference import exporter, outside
from experiment.inference.graph import Example, Graph
from experiment.inference.new_process import NewProcess, OutsideError
from experiment.tasks.detection import exporting
from structure.backbones.slim import SlimBackbone
from structure.detection.model import SegDetectorModel
from structure.detection.unet import UNetDecoder
from tests.inference.support import export_graph, labrig_, records, tiny_language
from tests.support import ROOT, RUN, add_parts, train

# torch's exporters take seconds to import.
pytestmark = [pytest.mark.xdist_group("export"), pytest.mark.usefixtures("shared_process")]

SHORT = "train.epochs=1", "points.size=16"


def program(file="model.pt2"):
    extra = {"labrig_model.json": ""}
    loaded = torch.export.load(file, extra_files=extra)
    return loaded, json.loads(extra["labrig_model.json"])


def train_with(code, *overrides):
    add_parts(f"""
        class Own(Net):
            def forward(self, batch, training=True):
                loss, logits = super().forward(batch)  # so it reads the targets even to predict
                if training:
                    return loss, logits
                {code}
    """)
    return train(
        *SHORT, "structure.builder.model={class: Own, width: 4}", "structure.measurer=null", *overrides
    )


def test_onnx_holds_the_validated_model_for_any_batch_size_and_goes_back_into_predict(project):
    import onnxruntime

    hard = "structure.builder.model={dropout: 0.5, norm: true}", "train.ema=0.5"
    result = train(*SHORT, *hard, "validation.data_loaders.dev.batch_size=1")
    labrig_("export", RUN)
    runner, x = onnxruntime.InferenceSession("model.onnx"), torch.randn(17, 2)
    assert [(one.name, one.shape) for one in runner.get_inputs()] == [("x", ["batch", 2])]
    expected = result.model({"x": x}, training=False).detach().numpy()
    assert runner.run(["output"], {"x": x.numpy()})[0] == pytest.approx(expected, abs=1e-5)
    assert str(project).encode() not in Path("model.onnx").read_bytes()

    labrig_("export", RUN, "-o", "model.safetensors")
    assert all(
        torch.equal(one, result.model.state_dict()[key])
        for key, one in load_file("model.safetensors").items()
    )
    found = []
    for weights in ("final", "model.onnx", "model.safetensors"):
        labrig_("predict", RUN, "--data", "dev", "--resume", weights)
        found.append(np.array([one["output"] for one in records()]))
    assert found[1] == pytest.approx(found[0], abs=1e-5) and (found[2] == found[0]).all()
    with pytest.raises(labrig.InputError, match="name its run folder or experiment file"):
        labrig_("predict", "model.onnx", "page.png")


def test_the_inputs_are_what_the_prediction_depends_on_even_where_the_example_hides_it(project):
    # Every index is below 1000, so that input changes nothing in the examples, as with a mask of ones.
    model = train_with("logits[:, 0] *= batch['index'] < 1000; return {'x': logits, 'none': None}").model
    labrig_("export", RUN, "-o", "model.pt2")
    loaded, facts = program()
    assert list(loaded.graph_signature.user_inputs) == list(facts["inputs"]) == ["x", "index"]
    batch = {"x": torch.randn(9, 2), "y": torch.zeros(9).long(), "index": torch.arange(996, 1005)}
    found = loaded.module()(batch["x"], batch["index"])
    torch.testing.assert_close(found, {"x_2": model(batch, training=False)["x"]})


def test_a_value_that_is_no_tensor_becomes_a_constant_only_if_it_suits_all_samples(project, capsys):
    add_parts("""
        class Spoken(Points):
            def __getitem__(self, index):
                return super().__getitem__(index) | {"id": f"r{index}", "lang": "en" if index < 20 else "de"}
    """)
    train_with(
        "return logits if batch['lang'][0] == 'en' else -logits",
        "validation.data_loaders.dev.dataset={class: Spoken, size: 24}",
    )
    with pytest.raises(labrig.InputError, match=r"`lang`, which is \['en'\] in one batch and \['de'\]"):
        labrig_("export", RUN)
    assert not Path("model.onnx").exists()
    labrig_("export", RUN, "validation.data_loaders.dev.dataset.size=20")
    told = capsys.readouterr().err
    assert "reads `lang`" in told and "`id`" not in told
    with pytest.raises(labrig.InputError, match=r"while `lang` is \['en'\], but a batch has .*'de'"):
        labrig_("predict", RUN, "--data", "dev", "--resume", "model.onnx")


def test_a_model_that_takes_keywords_and_samples_of_many_lengths(project):
    add_parts("""
        class Rows(Points):
            def __getitem__(self, index):
                return {"values": self.x[index].repeat(2 + index % 3, 1), "label": self.y[index]}

        class Pooled(Net):
            def forward(self, rows):
                return self.last(self.first(rows).mean(1))
    """)
    builder = "{model: {class: Pooled, width: 4}, call: keywords, loss: CrossEntropyLoss}"
    changes = f"structure.builder={builder}", "structure.builder.inputs={rows: values, labels: label}"
    data = [
        "points.class=Rows",
        "train.data_loader.batch_size=1",
        "validation=null",
        "structure.measurer=null",
    ]
    module, rows = train(*SHORT, *changes, *data).module, torch.randn(4, 7, 2)
    labrig_("export", RUN, "-o", "model.pt2")
    loaded, facts = program()
    assert facts["inputs"] == {"values": {"dtype": "float32", "shape": ["batch", "values_axis_1", 2]}}
    torch.testing.assert_close(loaded.module()(rows), module(rows))


def test_a_language_models_length_is_free_up_to_its_context(project, capsys):
    model, tokens = labrig.load(tiny_language()).train().model, torch.randint(256, (4, 7))
    labrig_("export", "language.yaml", "-o", "model.pt2")
    assert "`length` is at most 20" in capsys.readouterr().err
    loaded, facts = program()
    assert facts["largest_sizes"] == {"length": 20}
    torch.testing.assert_close(loaded.module()(tokens), model({"tokens": tokens}, training=False))
    assert not loaded.example_inputs[0][0].any()  # none of the user's data is in the file


class Enlarging(torch.nn.Module):
    def forward(self, features, training):
        return torch.nn.functional.interpolate(features, scale_factor=32)


def test_a_detectors_program_gives_its_maps_at_another_size(project, monkeypatch):
    checkpoint, image = ROOT / "tests/stored/format_1/detector/checkpoint", torch.rand(1, 3, 64, 96)
    # The checkpoint's own layers would take seconds to trace.
    model = SegDetectorModel(torch.nn.Conv2d(3, 1, 32, 32), Enlarging()).eval()
    monkeypatch.setattr(exporting, "load_detector_model", lambda *_: model)
    labrig_("export", checkpoint, "-o", "model.pt2")
    loaded, facts = program()
    torch.testing.assert_close(loaded.module()(image), model({"image": image}, training=False))
    assert facts["inputs"]["image"]["shape"] == ["batch", 3, "height", "width"] and "labrig_spec" in facts
    with pytest.raises(labrig.InputError, match="--data goes with --int8"):
        labrig_("export", checkpoint, "--data", "unseen")


@pytest.fixture
def traces(monkeypatch):
    """A spy on the exporter's traces."""
    spy = Mock(wraps=exporter.trace_program)
    monkeypatch.setattr(exporter, "trace_program", spy)
    return spy


def test_a_detector_of_known_layers_is_traced_at_one_size_with_its_deformable_layers(project, traces):
    import onnxruntime

    torch.manual_seed(0)
    model = SegDetectorModel(SlimBackbone((4, 4, 4, 4)), UNetDecoder((4, 4, 4, 4))).eval()
    for block, strided_offsets in zip(model.backbone.stages[1:3], (True, False), strict=True):
        block.conv1.stride, block.conv2.stride = (1, 1), (2, 2)
        block.make_deformable(strided_offsets)
        torch.nn.init.normal_(block.conv2_offset.weight, std=0.5)
    graph = exporting.detector_graph(model, is_onnx=True)
    export_graph(graph, "model.onnx")
    traces.assert_called_once_with(graph, False)
    session, image = onnxruntime.InferenceSession("model.onnx"), torch.randn(4, 3, 160, 96)
    assert session.get_inputs()[0].shape == ["batch", 3, "height", "width"]
    assert session.get_outputs()[0].shape == ["batch", 1, "height", "width"]
    expected = model({"image": image}, training=False).detach().numpy()
    assert session.run(None, {"image": image.numpy()})[0] == pytest.approx(expected, abs=1e-5)


def test_a_graph_is_traced_again_with_free_sizes_if_a_layer_of_torchs_kept_a_size(project, traces):
    examples = [Example({"x": x}, {"y": x.flatten(1)}) for x in (torch.randn(2, 3, 4), torch.randn(5, 3, 4))]
    axes = {"x": {0: "batch"}, "y": {0: "batch"}}
    export_graph(Graph(torch.nn.Flatten().eval(), examples, axes, "", has_no_size_logic=True), "model.onnx")
    assert [call.args[1] for call in traces.call_args_list] == [False, True]
    assert Path("model.onnx").exists()


def test_a_model_that_draws_its_samples_takes_its_noise_as_the_input(project):
    small = "structure.builder.model={layers: 1, width: 4}", "structure.visualizer=null", "validation=null"
    result = train("train.steps=2", "train.plot_interval=null", *small, file="flow")
    labrig_("export", result.folder, "-o", "model.pt2")
    torch.manual_seed(0)
    expected = result.model(11, training=False)
    torch.manual_seed(0)
    torch.testing.assert_close(program()[0].module()(torch.randn(11, 2)), expected)


@pytest.mark.parametrize(
    ("code", "complaint"),
    [
        (
            "return logits if logits.sum() > 0 else -logits",
            r"depends on the values.*\n.*parts.py:\d+: return",
        ),
        ("return logits / len(logits)", "only one size"),
        ("return logits + random.random()", "`output` differs from the original's"),
        ("return -logits if logits.shape[0] == 1 else logits", r"on `x` of \(1, 2\)"),
        ("return logits, 'words'", "`output.1` is a str"),
        ("return list(logits)", "differ in number"),
    ],
)
def test_nothing_is_written_for_a_model_that_a_graph_cannot_hold(project, code, complaint):
    train_with(code)
    with pytest.raises((labrig.InputError, labrig.RunError), match=complaint):
        labrig_("export", RUN, "-o", "model.pt2")
    assert not list(Path().glob("*model.pt2*"))


def test_weights_alone_are_refused_if_a_buffer_outside_them_was_trained(project):
    add_parts("""
        class Counting(Net):
            def __init__(self, width: int):
                super().__init__(width)
                self.register_buffer("seen", torch.zeros(()), persistent=False)

            def forward(self, batch, training=True):
                self.seen += self.training
                return super().forward(batch, training)
    """)
    train(*SHORT, "structure.builder.model={class: Counting, width: 4}")
    with pytest.raises(labrig.RunError, match=r"would differ in .?seen"):
        labrig_("export", RUN, "-o", "model.safetensors")
    assert not Path("model.safetensors").exists()


def test_a_program_that_opens_only_beside_the_users_code_is_not_written(project):
    add_parts("""
        @torch.library.custom_op("own::halve", mutates_args=())
        def halve(x: torch.Tensor) -> torch.Tensor:
            return x / 2

        halve.register_fake(torch.empty_like)
    """)
    train_with("return halve(logits)")
    with pytest.raises(labrig.InputError, match=r"does not open without the experiment's code"):
        labrig_("export", RUN, "-o", "model.pt2")
    assert not Path("model.pt2").exists()


def test_the_new_process_imports_nothing_of_labrig_and_its_end_is_an_error():
    imported = re.findall(r"^\s*(?:from|import) (\w+)", Path(outside.__file__).read_text(), re.MULTILINE)
    assert "torch" in imported and not {"labrig", "experiment", "structure", "data", "concern"} & set(
        imported
    )
    process = NewProcess()
    process.process.kill()
    with pytest.raises(OutsideError, match="ended with the status"):
        process.call("run", {})
