"""Settings that are allowed, but probably not what was meant."""

import pytest

from concern.errors import InputError
from experiment.config import ExperimentConfig
from tests.support import train, variant

SAMPLER = "train: {data_loader: {batch_sampler: {class: LengthBatches, max_tokens: 64}}}"


@pytest.mark.parametrize(
    ("override", "warning"),
    [
        ("validation.interval=1.0", "`1.0` means every step"),
        ("train.data_loader.batch_size=4", "`batch_size` replaces the file's `batch_sampler`"),
        ("validation.interval=1", None),
        ("train.steps=4", None),
    ],
)
def test_the_check_warns(project, override, warning):
    warnings = ExperimentConfig(variant(SAMPLER), [override]).document.warnings
    assert [one.problem for one in warnings] == ([warning] if warning else [])


def test_a_schedulers_rates_that_go_against_the_groups_own_are_refused(project):
    groups = "train.scheduler.parameter_groups={first: {lr: 0.01}}"
    with pytest.raises(InputError, match="list the parameters in no group first"):
        train(groups, "train.scheduler.learning_rate={class: OneCycleLR, max_lr: [0.01, 0.1]}")
    train(groups, "train.scheduler.learning_rate={class: OneCycleLR, max_lr: [0.1, 0.01]}")
