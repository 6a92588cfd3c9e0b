"""The built-in models and measurers with parts that are the user's."""

import functools
import logging
import math

import pytest
import torch
from torch import nn

from experiment.catalogue import is_built_in
from structure.classification.model import ClassifierModel
from structure.language.measurer import LanguageMeasurer


class GreyBackbone(nn.Conv2d):
    channels = 1  # This is the number of the image's channels, and not a list of the features' widths.

    def forward(self, images):
        return [super().forward(images)]


def test_a_classifier_measures_a_backbone_whose_channels_are_no_list():
    model = ClassifierModel(GreyBackbone(1, 5, 3), classes=2)
    assert model({"image": torch.zeros(4, 1, 8, 8)}, training=False).shape == (4, 2)
    assert model.head.in_features == 5


def test_tokens_that_are_no_bytes_have_no_loss_for_each_character():
    measurer = LanguageMeasurer()
    raws = [
        measurer.validate_measure({"targets": torch.tensor([targets])}, torch.zeros(1, 2, 1000))
        for targets in ([130, 7], [140, 999])
    ]
    loss = math.log(1000)
    assert measurer.gather_measure(raws, logging.getLogger("test")) == pytest.approx(
        {"loss": loss, "sequence_loss": 2 * loss, "perplexity": 1000}, rel=1e-5
    )


def test_a_wrapper_with_the_name_of_a_built_in_is_not_that_built_in():
    @functools.wraps(ClassifierModel, updated=())
    def wrapper(backbone):
        return ClassifierModel(backbone, classes=2)

    assert is_built_in(ClassifierModel) and not is_built_in(wrapper)


def test_a_small_vocabulary_that_is_not_ascii_has_no_loss_per_character():
    measurer = LanguageMeasurer()

    def score_names(token, vocabulary_size):
        raw = measurer.validate_measure(
            {"targets": torch.tensor([[1, token]])}, torch.zeros(1, 2, vocabulary_size)
        )
        return measurer.gather_measure([raw], None).keys()

    assert "character_loss" not in score_names(150, 200)
    assert "character_loss" in score_names(150, 256) and "character_loss" in score_names(100, 128)
