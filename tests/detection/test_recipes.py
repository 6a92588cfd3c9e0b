import json
import shlex
import zipfile
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import cv2
import numpy as np
import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import labrig
from concern.tensors import bytes_in, to_device
from data.detection.collation import TARGET_MAPS, collate
from data.detection.rendered import RenderedWords
from experiment.config import ExperimentConfig
from structure.detection.visualizer import COLOURS, LEGEND_HEIGHT, SegDetectorVisualizer
from tests.detection.test_geometry import box
from tests.support import assert_same_run, checkpoint, command, resumed_at, train, write

pytestmark = pytest.mark.xdist_group("quickstart")


@pytest.fixture(scope="module")
def result(tmp_path_factory):
    root = f"logger.log_dir={tmp_path_factory.mktemp('runs')}"
    return train("train.epochs=2", "unseen_data.size=20", root, file="quickstart")


def test_a_short_quickstart_finds_words_and_eval_writes_them_out(project, result):
    assert result.scores["unseen"]["fmeasure"] > 0.8
    assert len(list(result.pictures.glob("*.png"))) == 8
    assert len(EventAccumulator(str(result.folder / "summaries")).Reload().Images("unseen/words_1_0")) == 2

    scored = command("eval", result.folder, "--visualize", "--json", "--batch_size", "3")
    assert json.loads(scored.stdout) == result.scores
    record = json.loads(Path("results/scores.json").read_text())
    assert record["breakdowns"]["unseen"]["box_thresh 0.6"] == result.scores["unseen"]
    assert (record["representer"]["box_thresh"], record["protocol"][:10]) == (0.6, "ICDAR 2015")
    assert (
        len(list(Path("results/visualize").glob("*.png"))) == len(list(Path("results").glob("res_*"))) == 20
    )
    *corners, score = Path("results/res_words_1_0.txt").read_text().splitlines()[0].split(",")
    assert len(corners) == 8
    assert all(map(str.isdigit, corners))
    assert 0.6 <= float(score) <= 1


def test_the_quickstart_resumes_exactly_with_other_workers(project, monkeypatch):
    Path("stop.yaml").write_text(
        f"import: [{Path(labrig.__file__).parents[1]}/experiments/quickstart.yaml]\n"
        "package: [./parts.py]\nhooks: [Interrupt]"
    )
    small = ["train_data.size=40", "train.epochs=2", "unseen_data.size=2", "logger.log_interval=2"]
    straight = train(*small, file="stop.yaml")
    monkeypatch.setenv("STOP_AT", "3")
    assert train(*small, "train.data_loader.num_workers=2", file="stop.yaml").status == "stopped"
    resumed = train(*small, "train.checkpoint.resume=auto", file="stop.yaml")
    assert resumed_at(resumed.folder) == [3]
    assert_same_run(straight.folder, resumed.folder)


def test_the_receipts_recipe_runs_on_the_real_scans(project, shared):
    result = train(f"load_root={shared / 'data'}", "debug=true", file="receipts")
    assert (result.folder.parent.name, result.step) == ("receipts_debug", 4)
    assert len(list(result.pictures.iterdir())) == 2


def test_pictures_tell_matched_missed_and_false_apart():
    batch = {"image": torch.zeros(1, 3, 100, 400), "shape": [(200, 800)], "filename": ["scans/a.1.jpg"]}
    batch |= {"polygons": [[box(20, 20, 100, 60), box(220, 20, 300, 60)]], "ignore_tags": [[False, False]]}
    output = ([[box(20, 20, 100, 60), box(420, 20, 500, 60)]], [[0.9, 0.8]])
    picture = SegDetectorVisualizer().visualize(batch, output, torch.ones(1, 1, 100, 400))["a.1"][
        LEGEND_HEIGHT:
    ]
    assert [tuple(picture[10, x]) for x in (30, 130, 230)] == [
        COLOURS[k] for k in ("matched", "missed", "false")
    ]
    assert (picture[:, 400:] == cv2.applyColorMap(np.uint8([[255]]), cv2.COLORMAP_INFERNO)).all()


def write_pages(folder):
    for index, size in enumerate([(320, 320), (450, 210)]):
        page = RenderedWords(1, size, seed=9)[0]
        rows = [
            ",".join(map(str, line["poly"].ravel().round())) + f",{line['text']}" for line in page["lines"]
        ]
        write(f"{folder}/gt_a.{index}.txt", "\n".join(rows))
        cv2.imwrite(f"{folder}/a.{index}.png", page["image"])


def regions_in(folder):
    return {file.name: np.loadtxt(file, delimiter=",", ndmin=2) for file in Path(folder).glob("res_*.txt")}


def test_predict_needs_only_the_checkpoint_and_survives_a_bad_image(project, result):
    write_pages("pages")
    write("pages/bad.jpg", "junk")
    Path("model").write_bytes(result.checkpoint.read_bytes())
    assert "bad.jpg is damaged" in command("predict", "model", "pages", "--visualize", status=2).stderr
    assert sorted(file.name for file in Path("demo_results").iterdir()) == [
        ".labrig-inputs",
        *(f"res_a.{index}.{kind}" for index in (0, 1) for kind in ("png", "txt")),
    ]
    scored = command("score", "pages", "demo_results", "--json")
    assert json.loads(scored.stdout)["fmeasure"] > 0.7 and "as with --points 4" in scored.stderr
    command("predict", result.folder, "pages/*.png", "--json", "--polygon", "--image_short_side", "320")
    assert len(json.loads(Path("demo_results/res_a.1.json").read_text())["regions"][0]["points"]) > 4


def test_exported_models_carry_their_thresholds_and_find_the_same_regions(project, result):
    write_pages("pages")
    command("predict", result.checkpoint, "pages", "--thresh", "0.7", "--result-dir", "torch")
    command("predict", result.checkpoint, "pages", "--result-dir", "default")
    assert len(regions_in("torch")) == 2
    for name, rows in regions_in("torch").items():
        assert rows.size and not np.array_equal(rows, regions_in("default")[name])
    for kind in ("onnx", "safetensors"):
        command("export", result.checkpoint, "--thresh", "0.7", "-o", f"model.{kind}")
        command("predict", f"model.{kind}", "pages", "--result-dir", kind)
        assert len(regions_in(kind)) == 2
        for name, rows in regions_in("torch").items():
            assert regions_in(kind)[name] == pytest.approx(rows, abs=2e-4)


def test_a_checkpoint_cannot_make_predict_import_code(project, result):
    write_pages("pages")
    write("mine.py", "open('imported', 'w')")
    state = checkpoint(result.checkpoint)
    state["config"] = "package: [mine]\n" + state["config"].replace("SlimBackbone", "mine.Backbone")
    torch.save(state, "model")
    assert "name its experiment file" in command("predict", "model", "pages", status=2).stderr
    assert not Path("imported").exists()


def test_the_data_check_counts_locates_problems_and_draws_a_sheet(project):
    write_pages("pages")
    write("pages/gt_a.1.txt", "1,1,50,1,50,20,1,20,fine\n0,0,50,40,50,0,0,20,bow\n1,1,9,1,9,9,1,9,###")
    told = command(
        "check",
        "dbnet_cpu",
        "--data",
        "train_data.image_dir=pages",
        "test_data.image_dir=gone",
        "-b",
        "2",
        status=2,
    ).stdout
    assert all(
        words in told for words in ("images 2", "ignored 1", "gt_a.1.txt:2: the polygon crosses itself")
    )
    assert "validation test\n  error:" in told
    assert cv2.imread("workspace/dbnet_cpu/contact_sheet.png").shape == (1280, 1280, 3)


def test_score_refuses_stray_results_and_oversized_archives(project):
    write_pages("pages")
    write("found/res_other.txt", "")
    assert "res_other.txt has no truth file" in command("score", "pages", "found", status=2).stderr
    with zipfile.ZipFile("large.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("res_a.0.txt", " " * 2**25)
    assert "more than the limit" in command("score", "pages", "large.zip", status=2).stderr


@pytest.mark.parametrize("data", ["icdar2015", "total_text", "td500"])
@pytest.mark.parametrize(
    ("model", "width", "decoder"),
    [
        ("resnet50", 2048, "SegDetector"),
        ("dbnetpp", 2048, "SegSpatialScaleDetector"),
        ("mobilenet", 960, "SegDetector"),
    ],
)
def test_each_benchmark_recipe_takes_each_model(project, data, model, width, decoder):
    config = ExperimentConfig(write("mine.yaml", f"import: [{data}, models/{model}]"))
    built = config.build(train=None, validation=None).structure.builder.model.eval()
    assert (built.backbone.channels[-1], type(built.decoder).__name__) == (width, decoder)
    assert built({"image": torch.zeros(1, 3, 64, 64)}, training=False).shape == (1, 1, 64, 64)


@pytest.mark.parametrize("workers", [0, 1])
def test_batches_travel_in_8_bits_and_arrive_as_their_samples_would_stack(workers):
    config = ExperimentConfig("quickstart", [f"train.data_loader.num_workers={workers}"])
    loader = config.construction.build(config.settings.train.data_loader.call)

    def first_batch(**changes):
        with closing(replace(loader, **changes).feed(0, training=True)) as feed:
            return next(feed.first_epoch()).content

    as_uint8, seen = first_batch(), []
    as_float = first_batch(num_workers=0, collect_fn=lambda samples: seen.extend(samples) or collate(samples))
    assert seen[0]["image"].dtype == torch.float32 and seen[0]["gt"].dtype == np.float32
    assert bytes_in(as_uint8) < 0.4 * bytes_in(as_float)
    arrived = to_device(as_uint8, torch.device("cpu"))
    assert type(arrived) is dict and all(
        torch.equal(arrived[key], as_float[key]) for key in ("image", *TARGET_MAPS)
    )


POOR_SETTINGS = """
    define:
      - name: small_pages
        class: RenderedWords
        size: 4
        seed: 2
        processes:
          - {class: AugmentDetectionData, augmenter_args: [[Resize, 0.5]], only_resize: true}
          - MakeICDARData
          - NormalizeImage
    structure: {representer: {grow_ratio: 0.3, box_thresh: 0.99}}
    validation:
      data_loaders: {unseen: {dataset: ^small_pages, batch_size: 3}}
      visualize: false
    evaluation:
      data_loaders:
        test:
          dataset:
            class: RenderedWords
            size: 2
            seed: 3
            processes:
              - {class: AugmentDetectionData, augmenter_args: [[Resize, 0.5]], only_resize: true}
              - MakeICDARData
              - NormalizeImage
"""


def test_found_thresholds_recover_the_score_and_reach_eval_predict_and_export(project, result):
    files = [str(result.folder), str(write("poor.yaml", POOR_SETTINGS))]
    found = command("find", "thresholds", *files, "--thresh", "0.95", "-o", "best.yaml", "--json")
    choice = json.loads(found.stdout)
    assert choice["loader"] == "unseen" and choice["before"]["scores"]["fmeasure"] == 0
    assert choice["scores"]["fmeasure"] > 0.8 and choice["size"][1] > 0.5
    evaluating, predicting, exporting, python, note = found.stderr.partition("To use it:\n")[2].splitlines()
    assert "inflates the score of `unseen`" in note
    scored = command(*shlex.split(evaluating)[1:], "--data", "unseen", "--json")
    assert json.loads(scored.stdout) == {"unseen": choice["scores"]}

    write_pages("IMAGES")
    command(*shlex.split(predicting)[1:])
    command(*shlex.split(exporting)[1:], "-o", "model.safetensors")
    files.append("best.yaml")
    assert python == f"  labrig.Predictor({files})"
    for predictor in (labrig.Predictor(files), labrig.Predictor("model.safetensors")):
        assert choice["representer"].items() <= vars(predictor.detector.representer).items()
        assert predictor.detector.size_for(100, 100) == (round(100 * choice["size"][1]),) * 2
        assert len(predictor("IMAGES/a.0.png")) == len(regions_in("demo_results")["res_a.0.txt"])


def test_a_choice_for_an_experiment_file_finds_its_run_and_replaces_only_a_choice(project, result):
    words = ["unseen_data.size=1", "--save-root", result.folder.parents[1], "--json"]
    finder = ["find", "thresholds", "quickstart", *words, "-o"]
    found = command(*finder, "choice.yaml", "--polygon")
    evaluating = found.stderr.partition("To use it:\n")[2].splitlines()[0]
    scored = command(*shlex.split(evaluating)[1:], "--json")
    assert json.loads(scored.stdout) == {"unseen": json.loads(found.stdout)["scores"]}
    assert "polygon: true" in Path("choice.yaml").read_text()

    command(*finder, "choice.yaml")
    assert "polygon" not in Path("choice.yaml").read_text()
    experiment = Path("points.yaml").read_text()
    assert "is no earlier choice" in command(*finder, "points.yaml", status=2).stderr
    assert Path("points.yaml").read_text() == experiment


def test_thresholds_are_not_chosen_on_test_images(project, result):
    tested = write("tested.yaml", "evaluation: {data_loaders: {test: {dataset: ^unseen_data}}}")
    for words, message in [
        ([], "has only the test images"),
        (["--data", "test"], "never on the test images"),
        (["validation=null"], "never on the test images"),
    ]:
        assert message in command("find", "thresholds", result.folder, tested, *words, status=2).stderr
    assert "is for a text detector" in command("find", "thresholds", "points.yaml", status=2).stderr


def test_the_best_icdar_recipe_lets_no_test_image_choose():
    settings = ExperimentConfig("icdar2015_best").settings
    assert not settings.validation.data_loaders and list(settings.evaluation.data_loaders) == ["test"]
    assert settings.structure.representer.arguments == {"thresh": 0.5, "box_thresh": 0.6, "shrink_ratio": 0.4}
    assert settings.train.data_loader.call.arguments["dataset"].name == "ImageDataset"
