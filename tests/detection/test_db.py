"""DB's own files, commands, checkpoints and classes."""

import json
import runpy
from pathlib import Path

import onnxruntime
import pytest
import torch

import labrig
from experiment.tasks.detection.exporting import detector_graph
from structure.backbones import resnet
from structure.backbones.mobilenet import mobilenet_v3_large
from structure.detection.decoder import SegSpatialScaleDetector
from structure.detection.inference import speed_up
from structure.detection.model import SegDetectorModel
from tests.inference.support import export_graph
from tests.support import ROOT, command, train, write

SMALL = [
    "train_data.processes.1.size=[96,96]",
    "validate_data.processes.0.augmenter_args.0.1={height: 96, width: 160}",
    "structure.builder.model_args.backbone_args.pretrained=false",
]


def script(name):
    return [str(ROOT / name)]


def test_dbs_files_pass_and_forks_fail_only_for_what_they_lack(shared):
    files = [file for file in (shared / "reference").rglob("*.yaml") if not file.name.startswith("base")]
    assert sum("/db/" in str(file) for file in files) == 8
    for file in files:
        try:
            labrig.load(file)
        except labrig.InputError as error:
            assert "/forks/" in str(file)
            reasons = (
                "unknown class `RandomMotionBlur`",
                "cannot find `experiments/seg_detector/base_td500.yaml`",
            )
            assert all(one.problem.startswith(reasons) for one in error.mistakes), str(error)


@pytest.mark.parametrize("data", ["ic15", "totaltext"])
def test_dbs_three_scripts_run_with_its_flags(project, shared, data):
    Path("datasets").symlink_to(shared / "data")
    file = shared / f"reference/db/experiments/seg_detector/{data}_resnet18_deform_thre.yaml"
    flags = "--debug --batch_size 2 --num_workers 0 --validate --no-benchmark --num_gpus 1 --max_size 9"
    assert (
        "--max-size does nothing" in command(file, *SMALL, *flags.split(), program=script("train.py")).stderr
    )
    final = f"workspace/{file.stem}_debug/version_0/model/final"
    flags = f"--resume {final} --polygon --box_thresh 0.7 --debug --speed --data icdar2015"
    assert "samples/s" in command(file, *SMALL, *flags.split(), program=script("eval.py")).stderr
    assert len(list(Path("results").glob("res_*.txt"))) == 2
    image = shared / "data/icdar2015/test_images/img_1.jpg"
    flags = f"--resume {final} --image_path {image} --image_short_side 96 --visualize"
    command(file, *flags.split(), program=script("demo.py"))
    names = sorted(one.name for one in Path("demo_results").iterdir())
    assert names == [".labrig-inputs", "res_img_1.png", "res_img_1.txt"]


def test_a_db_checkpoint_is_scored_without_fetching_weights(project, shared):
    Path("datasets").symlink_to(shared / "data")
    make = runpy.run_path(str(shared / "reference/make_checkpoint.py"))["state_dict_for"]
    weights = make(shared / "reference/models/deformable_resnet18.keys.json")
    torch.save(weights, "theirs", _use_new_zipfile_serialization=False)
    file = shared / "reference/db/experiments/seg_detector/ic15_resnet18_deform_thre.yaml"
    offline = {"HF_HUB_OFFLINE": "1", "HF_HUB_CACHE": str(project / "empty")}
    scored = command(
        file, SMALL[1], "--resume", "theirs", "--debug", "--json", env=offline, program=script("eval.py")
    )
    assert "fmeasure" in json.loads(scored.stdout)["icdar2015"]
    assert (
        "cannot fetch timm/resnet18"
        in command(file, "--debug", env=offline, status=2, program=script("train.py")).stderr
    )


def test_pretrained_weights_come_from_a_file_and_must_fit(project):
    published = resnet.resnet18().state_dict() | {"fc.bias": torch.zeros(1000)}
    torch.save(published, "published.pt")
    backbone = resnet.deformable_resnet18(Path("published.pt"))
    backbone.load_pretrained()
    assert torch.equal(backbone.layer4[1].conv2.weight, published["layer4.1.conv2.weight"])
    with pytest.raises(labrig.InputError, match="does not fit resnet34"):
        resnet.resnet34(Path("published.pt")).load_pretrained()


def test_a_db_style_process_measurer_and_builder_work_unchanged(project):
    write("data/__init__.py", "import imgaug")
    write("data/processes/__init__.py", "")
    write(
        "data/processes/darken.py",
        """
        from concern.config import State
        from .data_process import DataProcess

        class Darken(DataProcess):
            by = State(default=1)

            def process(self, data):
                assert data["image"].dtype == "float32"
                data["image"] -= self.by
                open(f"darkened_by_{self.by}", "w").close()
                return data
    """,
    )
    write(
        "mine.py",
        """
        from concern import AverageMeter
        from concern.config import Configurable, State

        class Mine(Configurable):
            def validate_measure(self, batch, output, is_output_polygon=False, box_thresh=0.1):
                return [box_thresh + is_output_polygon]

            def gather_measure(self, raws, logger):
                return {"precision": AverageMeter().update(raws[0][0])}

        class MyBuilder(Configurable):
            model = State()

            def build(self, device, distributed, local_rank):
                return self.model.to(device)
    """,
    )
    write(
        "mine.yaml",
        """
        import: [quickstart]
        package: [data.processes.darken, mine]
        define:
          - name: unseen_data
            base: unseen_data
            processes: [{class: Darken, by: 5}, $MakeICDARData, $NormalizeImage]
        structure: {measurer: $Mine, representer: {polygon: true, box_thresh: 0.25}}
        fast_dev_run: true
    """,
    )
    builder = "structure.builder={class: MyBuilder, model: {loss: $L1BalanceCELoss}}"
    assert train(builder, file="mine.yaml").scores == {"unseen": {"precision": 1.25}}
    assert Path("darkened_by_5").exists()


@pytest.mark.parametrize("make", [resnet.deformable_resnet50, mobilenet_v3_large])
def test_deformable_and_attentive_models_export_with_dynamic_sizes(project, make):
    backbone = make()
    for name, parameter in backbone.named_parameters():
        if "_offset.bias" in name:
            torch.nn.init.normal_(parameter)
    decoder = SegSpatialScaleDetector(backbone.channels, 32, attention_type="scale_channel_spatial")
    model = SegDetectorModel(backbone, decoder)
    for norm in (one for one in model.modules() if isinstance(one, torch.nn.BatchNorm2d)):
        norm.momentum = 1.0
    model({"image": torch.rand(2, 3, 96, 96) - 0.5}, training=False)  # for sound statistics
    export_graph(detector_graph(model.eval(), is_onnx=True), "model.onnx")
    image = torch.rand(1, 3, 128, 64) - 0.5
    (probability,) = onnxruntime.InferenceSession("model.onnx").run(None, {"image": image.numpy()})
    assert probability == pytest.approx(model({"image": image}, training=False).detach().numpy(), abs=1e-3)


@pytest.mark.parametrize("make", [resnet.deformable_resnet18, resnet.resnet50, mobilenet_v3_large])
def test_a_detector_that_is_sped_up_gives_the_same_maps(make):
    torch.manual_seed(0)
    backbone, batch = make(), {"image": torch.randn(2, 3, 64, 96)}
    model = SegDetectorModel(backbone, SegSpatialScaleDetector(backbone.channels, 32))
    with torch.no_grad():
        for _ in range(20):  # so that the statistics are not the neutral ones
            model(batch, training=False)
        before, layers = model.eval()(batch, training=False), str(model).count("BatchNorm")
        speed_up(model)
        torch.testing.assert_close(model(batch, training=False), before, rtol=0, atol=before.std() / 50)
    assert before.std() > 0 and str(model).count("BatchNorm") < layers / 3
