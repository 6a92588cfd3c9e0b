import json
from pathlib import Path

import cv2
import numpy as np
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import labrig
from structure.detection.visualizer import COLOURS, LEGEND_HEIGHT, SegDetectorVisualizer
from tests.detection.test_geometry import box
from tests.support import assert_same_run, command, train


def test_a_short_quickstart_finds_words_and_eval_writes_them_out(project):
    result = train("train.epochs=2", "unseen_data.size=20", file="quickstart")
    assert result.scores["unseen"]["fmeasure"] > 0.8
    assert len(list(result.pictures.glob("*.png"))) == 8
    assert len(EventAccumulator(str(result.folder / "summaries")).Reload().Images("unseen/words_1_0")) == 2

    scored = command("eval", result.folder, "--visualize", "--json", "--batch_size", "3")
    assert json.loads(scored.stdout) == result.scores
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
    assert_same_run(straight.folder, train(*small, "train.checkpoint.resume=auto", file="stop.yaml").folder)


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
