import json
import logging
import statistics
from collections import Counter

import cv2
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from concern.errors import InputError
from data.classification.folders import ClassFolders
from data.combined import JoinedDataset
from data.splitting import SplitDataset
from tests.support import command, only_mistake, train, variant

FOLDS = """
    define:
      - {name: rest, class: SplitDataset, dataset: ^points, part: rest, folds: 3, fold: 0, stratify_by: y}
    train: {data_loader: {dataset: ^rest}, steps: 3}
    validation: {data_loaders: {dev: {dataset: {base: rest, part: held_out}}}}
"""
ROWS = st.lists(st.tuples(st.integers(0, 3), st.integers(0, 30)), min_size=20, max_size=120)


def sides(rows, **arguments):
    return [SplitDataset(rows, part, **arguments).indices.tolist() for part in ("held_out", "rest")]


def test_a_plain_split_has_the_samples_that_it_had_in_the_first_release():
    # These are the indices that SplitDataset held out at commit aa36875.
    held_out = [3, 6, 13, 14, 15, 17, 30, 35, 41, 43]
    assert sides(range(50), held_out=0.2, seed=3) == [held_out, sorted(set(range(50)) - set(held_out))]
    assert sides(range(23))[0] == [15, 16]


@given(ROWS, st.integers(2, 7), st.sampled_from([None, 0]), st.sampled_from([None, 1]), st.integers(0, 9))
def test_each_sample_is_held_out_once_with_its_group_and_in_its_classes_share(
    rows, folds, label, group, seed
):
    arguments = {"folds": folds, "stratify_by": label, "group_by": group, "seed": seed}
    if group and len({row[1] for row in rows}) < folds:
        with pytest.raises(InputError, match="leaves a part empty"):
            sides(rows, fold=0, **arguments)
        return
    splits = [sides(rows, fold=fold, **arguments) for fold in range(folds)]
    assert sorted(index for held, _ in splits for index in held) == list(range(len(rows)))
    for held, rest in splits:
        assert held and sorted(held + rest) == list(range(len(rows)))
        if group:
            assert not {rows[one][1] for one in held} & {rows[one][1] for one in rest}
            continue
        assert abs(len(held) - len(rows) / folds) < 1
        if label is not None:
            for kind, count in Counter(row[0] for row in rows).items():
                assert abs(sum(rows[one][0] == kind for one in held) - count / folds) < 1


@pytest.mark.parametrize("group", [None, "patient"])
@pytest.mark.parametrize("cut", [{"held_out": 0.2}, {"folds": 5, "fold": 4}])
def test_a_rare_class_gets_its_share(cut, group):
    rng = np.random.default_rng(0)
    patients = rng.integers(0, 200, 1000)
    rows = [{"patient": f"p{one}", "sick": torch.tensor(one < 20)} for one in patients]
    for seed in range(5):
        held, _ = sides(rows, stratify_by="sick", group_by=group, seed=seed, **cut)
        assert len(held) == pytest.approx(200, abs=5)
        assert sum(patients[held] < 20) == pytest.approx(sum(patients < 20) / 5, abs=3)


class Listing:
    """Samples that `make_sample` gives for each index, beside lists that may or may not describe them."""

    def __init__(self, size, make_sample, **lists):
        self.size, self.make_sample, self.loads = size, make_sample, 0
        vars(self).update(lists)

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        self.loads += 1
        return self.make_sample(index)


@pytest.mark.parametrize(
    ("make_sample", "most_loads"),
    [
        (lambda index: {"label": torch.tensor(index % 2)}, 51),
        (lambda index: (0.5, index % 2), 1),
        (lambda index: {"label": torch.eye(2)[index % 2]}, 1),
    ],
    ids=["dict", "tuple", "one-hot"],
)
def test_a_list_in_the_dataset_spares_loading_most_samples(caplog, make_sample, most_loads):
    caplog.set_level(logging.INFO, "labrig")
    datasets = [Listing(600, make_sample, labels=np.arange(600) % 2) for _ in range(2)]
    held = SplitDataset(JoinedDataset(datasets), "held_out", folds=3, fold=1, stratify_by="label").indices
    assert Counter(held % 2) == {0: 200, 1: 200}
    assert all(dataset.loads <= most_loads for dataset in datasets)
    assert "`stratify_by: label` takes the list `Listing.labels`" in caplog.text


def test_the_samples_win_over_a_list_that_only_has_their_keys_name(caplog):
    caplog.set_level(logging.INFO, "labrig")
    rows = [{"patient": index % 30} for index in range(120)]
    dataset = Listing(120, rows.__getitem__, patients=sorted(row["patient"] for row in rows))
    held, rest = sides(dataset, held_out=0.2, group_by="patient")
    assert not {index % 30 for index in held} & {index % 30 for index in rest}
    assert [held, rest] == sides(rows, held_out=0.2, group_by="patient")
    assert "takes the values of the samples" in caplog.text


def test_a_list_of_the_same_classes_under_other_names_keeps_its_split():
    names = ["dog", "cat", "emu"] * 20
    dataset = Listing(60, lambda index: {"label": index % 3}, labels=names)
    cut = {"folds": 3, "fold": 0}
    expected = sides([(name,) for name in names], stratify_by=0, **cut)
    assert sides(dataset, stratify_by="label", **cut) == expected
    assert sides([(index % 3,) for index in range(60)], stratify_by=0, **cut) != expected


def test_labels_with_random_noise_do_not_make_the_two_sides_overlap():
    rng = np.random.default_rng(0)
    dataset = Listing(60, lambda index: {"label": rng.integers(3)}, labels=np.arange(60) % 3)
    held, rest = sides(dataset, stratify_by="label")
    assert sorted(held + rest) == list(range(60))


def test_class_folders_are_stratified_without_reading_an_image(tmp_path):
    files = [tmp_path / name / f"{index}.png" for name in ("cat", "dog") for index in range(4)]
    for file in files:
        file.parent.mkdir(exist_ok=True)
        cv2.imwrite(str(file), np.zeros((4, 4), np.uint8))
    dataset = ClassFolders(tmp_path)
    for file in files:
        file.unlink()
    held, _ = sides(dataset, held_out=0.5, stratify_by="label")
    assert dataset.labels[held].tolist() == [0, 0, 1, 1]


@pytest.mark.parametrize(
    ("value", "key", "told"),
    [
        (1, "lable", "did you mean `label`"),
        (torch.ones(2), "label", "one number or text"),
        (np.nan, "label", "NaN"),
    ],
)
def test_a_key_that_cannot_split_is_refused(value, key, told):
    with pytest.raises(InputError, match=told):
        SplitDataset([{"label": value}] * 20, "rest", stratify_by=key)


def test_folds_that_would_overlap_or_do_not_exist_are_mistakes(project):
    file = variant(FOLDS)
    assert "`fold` is 1 here but 0" in only_mistake(file, "validation.data_loaders.dev.dataset.fold=1")
    assert "there is no fold 3 of 3" in only_mistake(file, "rest.fold=3")
    assert "needs the one to hold out" in only_mistake(file, "rest.fold=null")


def test_compare_gives_the_mean_over_folds(project):
    file = variant(FOLDS)
    scores = [train(f"rest.fold={fold}", file=file).scores["dev"] for fold in range(3)]
    assert sum(one["count"] for one in scores) == 160
    accuracies = [one["accuracy"] for one in scores]
    mean, deviation = statistics.mean(accuracies), statistics.stdev(accuracies)
    (group,) = json.loads(command("compare", "workspace", "--json").stdout)["over_seeds"]
    assert (group["folds"], group["seeds"], group["settings"]) == (3, 1, {})
    assert (group["mean"]["dev/accuracy"], group["std"]["dev/accuracy"]) == pytest.approx((mean, deviation))
    text = command("compare", "workspace").stdout
    assert "over folds" in text and f"{mean:.4f} ± {deviation:.4f}" in text
