"""An error in an imported component names the line that set its path."""

import re
from pathlib import Path

import pytest

from concern.errors import InputError
from experiment.config import ExperimentConfig
from tests.detection.test_labels import QUAD, folder_of
from tests.support import add_parts, variant, write


def error_of(text, *overrides, kind=InputError):
    config = ExperimentConfig(write("mine.yaml", text), overrides)
    with pytest.raises(kind) as caught:
        config.construction.build(config.settings.train.data_loader.dataset)
    return caught.value


MINE = """
    import: [dbnet_cpu]
    define:
      - {name: test_data, base: test_data, image_dir: scans}
      - name: train_data
        base: train_data
"""


@pytest.mark.parametrize(
    ("keys", "place"),
    [
        (["image_dir: scans", "label_dir: scans/gone"], "mine.yaml:7:16: train_data.label_dir: "),
        (["image_dir: scans", "label_dir: scans_gt"], "mine.yaml:7:16: train_data.label_dir: "),
        (["image_dir: scans"], "mine.yaml:6:16: train_data.image_dir: every label"),
        (["data_dir: [a]", "data_list:", "  - gone.txt"], "mine.yaml:8:9: train_data.data_list.0: "),
    ],
)
def test_the_line_of_the_path_comes_first(project, keys, place):
    folder_of(Path("scans"), {"a.png": None, "a.txt": f"{QUAD},###"})
    assert str(error_of(MINE + "".join(f"        {key}\n" for key in keys))).startswith(place)


def test_a_path_that_is_filled_in_is_traced_to_its_value(project):
    told = str(error_of("import: [receipts]\nload_root: gone"))
    assert told.startswith("mine.yaml:2:12, through ") and "receipts.yaml" in told
    assert str(error_of("import: [receipts]", "load_root=gone")).startswith("override")


def test_a_file_that_a_library_misses_has_a_traceback_only_through_the_users_code(project):
    add_parts("def read(f: str):\n    return torch.load(f)")
    text = "import: [points.yaml]\ndefine: [{name: points, class: %s, f: gone.pt}]"
    assert re.match(r"mine.yaml:2:32: points \(load\): .*gone.pt", str(error_of(text % "torch.load")))
    error_of(text % "read", kind=FileNotFoundError)


def test_an_error_in_a_users_dataset_notes_the_line_too(project):
    add_parts("""
        class Reader(Points):
            def __init__(self, file: str):
                open(file)
    """)
    variant(
        "define: [{name: own, class: Reader, file: a}]\ntrain: {data_loader: {dataset: ^own}}", "base.yaml"
    )
    error = error_of("import: [base.yaml]\ndefine: [{name: own, base: own, file: gone.csv}]", kind=OSError)
    assert "mine.yaml:2:39: own.file" in error.__notes__[-1]
