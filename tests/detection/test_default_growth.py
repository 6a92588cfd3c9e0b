"""A representer without keys undoes the shrinking of the training targets."""

import pytest
import yaml

import labrig
from data.detection.targets import MakeSegDetectionData
from experiment.config import ExperimentConfig
from structure.detection.representer import SegDetectorRepresenter
from tests.support import write


def experiment(*processes, representer="SegDetectorRepresenter"):
    pages = {"class": "ImageDataset", "image_dir": "pages", "processes": list(processes)}
    return {
        "structure": {
            "builder": {"model": "torch.nn.Identity", "loss": "MSELoss"},
            "representer": representer,
        },
        "train": {"data_loader": {"dataset": pages}, "scheduler": {"optimizer": "SGD"}},
    }


def growth(source, *overrides):
    config = ExperimentConfig(source, overrides)
    representer = config.construction.build(config.settings.structure.representer)
    return representer.shrink_ratio, representer.grow_ratio


def test_the_ratio_is_that_of_the_training_targets(project):
    shrinker = {"class": "MakeSegDetectionData", "shrink_ratio": 0.7}
    assert growth(experiment("MakeSegDetectionData")) == (0.4, None)
    assert growth(experiment(shrinker)) == (0.7, None)
    ready_made = experiment(MakeSegDetectionData(shrink_ratio=0.6), representer=SegDetectorRepresenter())
    assert growth(ready_made) == (0.6, None)
    assert growth(experiment(shrinker), "structure.representer.grow_ratio=2") == (None, 2)
    assert growth(experiment(shrinker), "structure.representer.shrink_ratio=null") == (None, None)
    assert growth(experiment()) == (None, None)
    with pytest.raises(labrig.InputError, match=r"set `structure\.representer\.shrink_ratio`"):
        growth(experiment(shrinker, "MakeSegDetectionData"))


def test_a_runs_config_and_a_file_of_dbs_keep_their_growth(project):
    def saved_as_run(text):
        write("run/run.json", '{"status": "finished"}')
        write("run/metrics.jsonl", "")
        return write("run/config.yaml", text).parent

    bare = experiment("MakeSegDetectionData")
    assert growth(saved_as_run(ExperimentConfig(bare).yaml())) == (0.4, None)
    assert growth(saved_as_run(yaml.safe_dump(bare))) == (None, None)
    opened = ExperimentConfig(bare).with_code(None, ExperimentConfig("run").run_code)
    assert "shrink_ratio" not in opened.yaml()
    for_db = {"define": [{"name": "Experiment", "class": "Experiment", **bare}]}
    assert growth(for_db) == (None, None)
    assert growth(write("printed.yaml", ExperimentConfig(for_db).yaml())) == (None, None)
