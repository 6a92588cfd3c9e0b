import pytest
import yaml

import labrig
from experiment.run.differences import FLAG_KEYS, essential_settings
from experiment.run.moving import has_settings_of
from labrig import flags
from tests.support import add_parts, variant, write

FEDERATED = """
    class Federated(Points):
        def __init__(self, size: int, num_workers: int = 2):
            super().__init__(size)
"""
LOADERS = """
    define:
      - {name: points, class: Federated, size: 16, num_workers: 2}
      - {name: shared, class: DataLoader, dataset: ^points, batch_size: 8, num_workers: 0}
    train: {data_loader: {num_workers: 0}}
    validation:
      data_loaders:
        dev: {dataset: {class: Federated, size: 8, num_workers: 2}, num_workers: 0}
        again: ^shared
    evaluation: {data_loaders: {test: ^shared}}
"""


@pytest.mark.parametrize(
    ("path", "is_same_experiment"),
    [
        ("train.data_loader", True),
        ("validation.data_loaders.dev", True),
        ("shared", True),
        ("points", False),
        ("validation.data_loaders.dev.dataset", False),
    ],
)
def test_only_a_loaders_num_workers_changes_no_result(project, path, is_same_experiment):
    add_parts(FEDERATED)
    file = variant(LOADERS)
    run = write("run/config.yaml", yaml.safe_dump(labrig.load(file).config)).parent
    changed_config = labrig.load(file, [f"{path}.num_workers=1"]).config
    assert has_settings_of(run, yaml.safe_dump(changed_config)) == is_same_experiment


def test_only_the_flags_in_cmd_and_only_the_logger_section_change_no_result():
    text = """
        define: [{name: logger, class: Decay, rate: 0.5}]
        hooks: {first: ^logger}
        cmd: {verbose: true, temperature: 2}
    """
    paths = [path for path, _ in essential_settings(text)]
    assert "logger.rate" in paths and "cmd.temperature" in paths and "cmd.verbose" not in paths
    assert essential_settings("logger: {level: debug}") == []
    assert set(FLAG_KEYS) == {flag.key for flag in flags.TRAIN + flags.EVAL + flags.PREDICT}
