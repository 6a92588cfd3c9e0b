"""The labelled images that `labrig score` and `labrig export --int8` take from a dataset of the user's."""

import numpy as np
import pytest

import labrig
from experiment.config import ExperimentConfig
from experiment.tasks.detection.labelled import LabelledImages
from tests.support import add_parts

PAGES = """
    import numpy as np

    class Pages:
        def __len__(self):
            return 1

        def __getitem__(self, index):
            return {"image": np.full((4, 4, 3), 7, np.uint8), "lines": []}

    class LoadsItsIndex(Pages):
        def load(self, path):
            return open(path + "/index.txt").read()

    class Normalizes(Pages):
        def __getitem__(self, index):
            return {"image": np.zeros((3, 4, 4), np.float32), "lines": []}

    class NormalizesAndLoads(Normalizes):
        load = Pages.__getitem__
"""


def labelled_images(dataset):
    add_parts(PAGES)
    return LabelledImages(
        ExperimentConfig("points.yaml", [f"validation.data_loaders.dev.dataset=${dataset}"])
    )


@pytest.mark.parametrize("dataset", ["Pages", "LoadsItsIndex", "NormalizesAndLoads"])
def test_a_method_called_load_is_used_only_if_the_sample_has_been_processed(project, dataset):
    assert np.array_equal(labelled_images(dataset)[0]["image"], np.full((4, 4, 3), 7))


def test_a_dataset_that_gives_only_processed_samples_is_refused(project):
    with pytest.raises(labrig.InputError, match=r"must have a `load\(index\)`"):
        labelled_images("Normalizes")[0]
