"""Settings that are allowed, but probably not what was meant."""

import pytest

from experiment.config import ExperimentConfig
from tests.support import log, train, variant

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


@pytest.mark.parametrize(("rates", "swapped"), [("[0.01, 0.1]", True), ("[0.1, 0.01]", False)])
def test_a_schedulers_rates_that_go_against_the_groups_own_get_a_warning(project, rates, swapped):
    groups = "train.scheduler.parameter_groups={first: {lr: 0.01}}"
    result = train(groups, f"train.scheduler.learning_rate={{class: OneCycleLR, max_lr: {rates}}}")
    assert ("list the parameters in no group first" in log(result.folder)) == swapped
