import numpy as np
import pytest
import torch

import labrig
from concern.imaging.pixels import NORMALIZATIONS, normalize, normalize_all
from data.processes.batch_colour import BatchColorJitter
from data.processes.colour import ColorJitter
from tests.support import add_parts, only_mistake, same, straight_and_resumed, train, variant, weights

PARTS = """
    from data.processes.colour import ColorJitter

    class Noise(nn.Module):
        def forward(self, batch):
            return {**batch, "x": batch["x"] + 0.1 * torch.randn_like(batch["x"]) * random.random()}

    class LazyNet(Net):
        def __init__(self, width: int):
            super().__init__(width)
            self.first = nn.LazyLinear(width)

        def forward(self, batch, training=True):
            return super().forward({**batch, "x": batch["wide"]}, training)

    class MyJitter(ColorJitter):
        pass

    def widen(batch):
        return {**batch, "wide": batch["x"].repeat(1, 3)}

    def forgetful(batch):
        batch["x"] += 1

    def per_sample(sample):
        return sample["rng"].random()
"""
SHORT = "train.steps=3"


@pytest.fixture(autouse=True)
def parts(project):
    add_parts(PARTS)


def test_a_run_with_them_resumes_to_the_same_bits(stopped_at):
    straight, _ = straight_and_resumed(stopped_at, variant("train: {steps: 8, device_processes: [Noise]}"))
    assert not same(weights(straight.folder), weights(train("train.steps=8").folder))


def test_each_training_batch_draws_anew_and_the_model_draws_as_without_them():
    draws = []
    settings = {"train.steps": 3, "train.accumulate": 2, "structure.builder.model.dropout": 0.5}
    listed = {"train.device_processes": [lambda batch: draws.append(torch.rand(()).item()) or batch]}
    runs = [labrig.load("points.yaml", one).train() for one in (settings, settings | listed)]
    assert len(set(draws)) == len(draws) == 6
    assert same(*(weights(run.folder) for run in runs))


def test_a_lazy_model_takes_its_shapes_from_the_processed_batch():
    settings = ["structure.builder.model={class: LazyNet, width: 4}", "validation.enabled=false"]
    assert train(SHORT, "train.device_processes=[widen]", *settings).model.first.in_features == 6


def test_loss_count_is_given_the_processed_batch():
    add_parts("""
        class Counting(Net):
            counted = 0

            def loss_count(self, batch):
                self.counted += 1
                return len(batch["wide"])
    """)
    settings = [
        "structure.builder.model={class: Counting, width: 4}",
        "validation.enabled=false",
        "train.accumulate=2",
    ]
    assert train(SHORT, "train.device_processes=[widen]", *settings).model.counted == 6


@pytest.mark.parametrize(
    ("text", "fix"),
    [
        ("train: {device_processes: [ColorJitter]}", "under the dataset's `processes`"),
        ("train: {device_processes: [MyJitter]}", "under the dataset's `processes`"),
        (
            "define: [{name: points, class: ImageDataset, image_dir: ., processes: [BatchColorJitter]}]",
            "under `train.device_processes`",
        ),
    ],
)
def test_a_process_in_the_wrong_list_is_sent_to_the_right_one(text, fix):
    told = only_mistake(variant(text))
    assert "variant.yaml:2" in told and fix in told


@pytest.mark.parametrize(
    ("name", "told"),
    [("forgetful", "returned None"), ("per_sample", "only a sample has"), ("BatchColorJitter", "`image`")],
)
def test_what_only_a_batch_can_show_is_told_plainly(name, told):
    with pytest.raises(labrig.InputError, match=f"{name}.*{told}"):
        train(SHORT, f"train.device_processes=[{name}]")


class Drawing:
    """Gives both kinds of jitter the same places within their ranges."""

    def __init__(self, places):
        self.places = places

    def uniform(self, low, high):
        return low + self.places * (high - low)


@pytest.mark.parametrize("style", ["db", "imagenet"])
def test_batch_color_jitter_changes_each_image_as_color_jitter_would(monkeypatch, style):
    rng = np.random.default_rng(0)
    images, places = rng.integers(256, size=(4, 9, 14, 3), dtype=np.uint8), rng.random((4, 4))
    in_order = iter(torch.tensor(places.T[[0, 2, 3, 1], :, None, None], dtype=torch.float32))
    monkeypatch.setattr(torch.Tensor, "uniform_", lambda _, low, high: low + next(in_order) * (high - low))
    arguments = {"brightness": 0.5, "contrast": 0.6, "saturation": 0.7, "hue": 0.2}
    batch = {"image": torch.from_numpy(normalize_all(images, style))}
    batch |= {} if style == "db" else {"normalization": [style] * 4}
    changed = BatchColorJitter(**arguments)(batch)["image"].numpy()
    for image, own, result in zip(images, places, changed, strict=True):
        expected = normalize(ColorJitter(**arguments)({"image": image, "rng": Drawing(own)})["image"], style)
        assert np.abs((result - expected) * NORMALIZATIONS[style].stds).max() < 1  # that one rounds


def test_batch_color_jitter_refuses_images_whose_style_it_was_not_told():
    images = normalize_all(np.full((1, 4, 4, 3), 255, np.uint8), "imagenet")
    with pytest.raises(labrig.InputError, match="keep the key `normalization`"):
        BatchColorJitter()({"image": torch.from_numpy(images)})
