"""What a file means."""

from pathlib import Path

import pytest
import torch
import yaml
from hypothesis import given
from hypothesis import strategies as st

import labrig
from concern.config.syntax import escape
from experiment.config import ExperimentConfig
from tests.support import add_parts, train, variant, write

PROBE = """
class Probe:
    def __init__(self, text: str = "", number: float = 0, count: int = 0, names: list[str] = (),
                 anything=None, path: Path | None = None, base: int = 0, class_: int = 0):
        vars(self).update(locals())

    def after_step(self, trainer): pass
"""


def config(file, *overrides):
    return labrig.load(file, overrides).config


def probe(arguments, *overrides, define="[]"):
    """The hook as it is built, having checked that the saved config builds it alike."""
    add_parts(PROBE)
    config = ExperimentConfig(
        variant(f"define: {define}\nhooks:\n  - {{class: Probe, {arguments}}}"), overrides
    )
    first, second = (
        one.build().hooks[0] for one in (config, ExperimentConfig(write("saved/again.yaml", config.yaml())))
    )
    assert vars(first) | {"self": None} == vars(second) | {"self": None}
    return first


def test_a_scalar_is_read_as_the_type_that_is_expected(project):
    built = probe(
        "text: 12e3, number: 4e-4, count: 1e3, names: [no, 010, 1.10, 2024-01-01], anything: [4e-4, no, a]"
    )
    assert (built.text, built.number, built.count) == ("12e3", 4e-4, 1000)
    assert built.names == ["no", "010", "1.10", "2024-01-01"]
    assert built.anything == [4e-4, False, "a"]


def test_placeholders_and_their_escapes(project, monkeypatch):
    monkeypatch.setenv("SIZE", "7")
    names = "['${env:UNSET,a,b}', 'e${train.epochs}', '$${x}', ^^points, $$Net, $5, '^[a-z]$']"
    arguments = f"count: '${{env:SIZE}}', names: {names}, path: $load_root$/a, anything: '${{sizes.crop}}'"
    built = probe(arguments, "train.epochs=5", "load_root=mine", define="[{name: sizes, crop: [1, 2]}]")
    assert (built.count, built.anything, built.path) == (7, [1, 2], project / "mine/a")
    assert built.names == ["a,b", "e5", "${x}", "^points", "$Net", "$5", "^[a-z]$"]


def test_arguments_called_base_and_class(project):
    built = probe("base_: 2, class_: 3, anything: {base_: 1, class_: a}")
    assert (built.base, built.class_, built.anything) == (2, 3, {"base": 1, "class": "a"})


@given(
    st.lists(
        st.sampled_from(["$", "^", "{", "}", "a", "Net", "load_root", " ", "é", '"', "\n", ": ", "#", "1"])
    )
)
def test_any_text_survives_the_saved_config(project, pieces):
    text = "".join(pieces)
    saved = labrig.load("points.yaml", {"cmd": {"note": escape(text)}})._config.yaml()
    assert ExperimentConfig(write("again.yaml", saved)).flags == {"note": text}


def test_a_variant_states_only_what_differs(project):
    variant("""
        define: [{name: points, base: points, size: 32}]
        train: {scheduler: {optimizer_args: {lr: 0.5}}, steps: 7}
        validation: {data_loaders: {dev: null, other: {dataset: ^points}}}
    """)
    resolved = config("variant.yaml")
    assert resolved["define"] == [{"name": "points", "class": "Points", "size": 32}]
    assert resolved["train"]["scheduler"]["optimizer_args"] == {"lr": 0.5, "momentum": 0.9}
    assert (resolved["train"]["steps"], "epochs" in resolved["train"]) == (7, False)
    assert list(resolved["validation"]["data_loaders"]) == ["other"]


def test_a_changed_class_drops_the_old_arguments_whatever_the_order(project):
    scheduler = "train.scheduler"
    changes = [f"{scheduler}.optimizer_args.lr=0.3", f"{scheduler}.optimizer=Adam"]
    for order in (changes, changes[::-1]):
        resolved = config("points.yaml", *order)
        assert resolved["train"]["scheduler"] == {"optimizer": "Adam", "optimizer_args": {"lr": 0.3}}
    model = "structure.builder.model={class: torch.nn.Linear, in_features: 2, out_features: 2}"
    assert (
        "width"
        not in config("points.yaml", model, "structure.builder.loss=MSELoss")["structure"]["builder"]["model"]
    )
    resolved = config("points.yaml", f"{scheduler}.optimizer_args.momentum=null")
    assert resolved["train"]["scheduler"]["optimizer_args"] == {"lr": 0.1}


@pytest.mark.parametrize("item", ["1", "-5", "RandomWindow"])
def test_one_item_of_a_list_changes(item):
    before = config("quickstart")["define"][0]["processes"]
    after = config("quickstart", f"train_data.processes.{item}.size=[96,64]")["define"][0]["processes"]
    assert after == [before[0], {"class": "RandomWindow", "size": [96, 64]}, *before[2:]]


def test_list_items_are_removed_and_added():
    changed = config("quickstart", "train_data.processes={0: null, 6: $MakeICDARData}")["define"][0][
        "processes"
    ]
    assert (len(changed), changed[0]["class"], changed[-1]) == (6, "RandomWindow", {"class": "MakeICDARData"})


def test_a_reference_is_one_object_and_a_change_through_it_is_a_copy(project):
    shared = ExperimentConfig("points.yaml", ["validation.data_loaders.dev.dataset=^points"]).build()
    assert shared.train.data_loader.dataset is shared.validation.data_loaders["dev"].dataset
    variant("validation: {data_loaders: {dev: {dataset: ^points}}}")
    apart = ExperimentConfig("variant.yaml", ["train.data_loader.dataset.size=16"]).build()
    assert (len(apart.train.data_loader.dataset), len(apart.validation.data_loaders["dev"].dataset)) == (
        16,
        160,
    )


def test_a_file_imported_twice_does_not_undo_what_came_between(project):
    variant("seed: 4", "left.yaml")
    variant("tag: right", "right.yaml")
    resolved = config(write("both.yaml", "import: [left.yaml, right.yaml]"))
    assert (resolved["seed"], resolved["tag"]) == (4, "right")


def test_dbs_longer_spelling_means_the_same(project):
    write(
        "deep/er/long.yaml",
        r"""
        import: ['common\base.yaml']
        package: [experiment, data.processes, training.learning_rate]
        define:
          name: Experiment
          class: Experiment
          structure:
            class: Structure
            builder: {class: Builder, model: Net, model_args: {width: 32}}
            measurer: $Accuracy
          train:
            class: TrainSettings
            data_loader: &loader {class: DataLoader, dataset: ^points, batch_size: 8}
            scheduler: {optimizer: SGD, optimizer_args: {lr: 0.1, momentum: 0.9}}
            epochs: 3
          validation:
            data_loaders: {dev: {<<: *loader, dataset: {base: points, size: 101}}}
            interval: 20
    """,
    )
    write(
        "deep/common/base.yaml",
        "package: [../../parts.py]\ndefine: [{name: points, class: Points, size: 160}]",
    )
    assert train(file="deep/er/long.yaml").history == train().history


def test_users_classes_by_module_file_and_dotted_path(project, tmp_path, monkeypatch):
    write("kit_of_mine/__init__.py", "")
    write("kit_of_mine/size.py", "SIZE = 9")
    write("kit_of_mine/sets.py", "from .size import SIZE\ndef numbers(): return list(range(SIZE))")
    layers = "[{class: torch.nn.Linear, in_features: 2, out_features: 3}, $torch.nn.ReLU]"
    for words in (["package: [kit_of_mine.sets]", "numbers"], ["", "kit_of_mine.sets.numbers"]):
        monkeypatch.chdir(project)
        saved = ExperimentConfig(
            variant(f"""
            {words[0]}
            structure: {{builder: {{model: {{class: torch.nn.Sequential, args: {layers}}}, loss: MSELoss}}}}
            train: {{data_loader: {{dataset: {words[1]}}}}}
        """)
        ).yaml()
        monkeypatch.chdir(tmp_path)
        built = ExperimentConfig(write("saved.yaml", saved)).build()
        assert (len(built.train.data_loader.dataset), built.structure.builder.model[0].out_features) == (9, 3)


def test_users_classes_by_entry_point(project, monkeypatch):
    write("site/plugged_in.py", "class Hook:\n    def after_step(self, trainer): trainer.stop('plugged')")
    write("site/plug-1.dist-info/METADATA", "Name: plug\nVersion: 1")
    write("site/plug-1.dist-info/entry_points.txt", "[labrig.components]\nPlug = plugged_in:Hook")
    monkeypatch.syspath_prepend(project / "site")
    assert train("hooks=[Plug]").stopped_by == "plugged"


def test_a_users_class_wins_over_a_builtin_but_a_mere_import_does_not(project):
    add_parts("""
        from torch.utils.data import DataLoader
        class CosineLearningRate:
            def get_learning_rate(self, epoch, step): return 0.125
    """)
    result = train("train.scheduler.learning_rate=CosineLearningRate", "train.data_loader.class=DataLoader")
    assert {row["lr"] for row in result.history if "lr" in row} == {0.125}


def test_a_configurable_gets_its_states_and_the_flags(project):
    add_parts("""
        from concern.config import Configurable, State
        class Parent(Configurable):
            depth = State(default=2)
        class Old(Parent):
            inner = State()
            late = State(autoload=False, default="d")
            def __init__(self, cmd={}, **kwargs):
                self.load_all(**kwargs)
                self.load("late", **kwargs)
                self.cmd = cmd
            def after_step(self, trainer): pass
    """)
    config = ExperimentConfig(
        variant("hooks: [{class: Old, inner: {class: Parent, depth: 5}, colour: 1}]"), flags={"lr": 0.1}
    )
    hook = config.build().hooks[0]
    assert (hook.depth, hook.late, hook.cmd, hook.dump()["inner"]["depth"]) == (2, "d", {"lr": 0.1}, 5)
    assert "Old has no State `colour`" in str(config.document.warnings[0])
    assert ExperimentConfig(write("again.yaml", config.yaml())).build().hooks[0].cmd == {"lr": 0.1}
    with pytest.raises(labrig.InputError, match=r"(?s)Old makes no use of `dept`.*did you mean `depth`"):
        ExperimentConfig(variant("hooks: [{class: Old, dept: 1}]")).build()


def test_a_change_to_an_unused_definition_is_not_silent(project):
    (warning,) = ExperimentConfig(
        variant("define: [{name: pionts, class: Points, size: 8}]")
    ).document.warnings
    assert "`pionts` is defined but never used" in str(warning)


def test_origins_say_where_each_value_came_from(project):
    text = ExperimentConfig(variant("seed: 4"), ["train.epochs=5"]).yaml(origins=True)
    assert "seed: 4  # variant.yaml:2:7" in text
    assert "epochs: 5  # override train.epochs=5" in text
    assert "width: 32  # points.yaml:7:32" in text
    assert yaml.safe_load(text)["package"] == [str(Path("parts.py").resolve())]


def test_torchs_own_kinds_of_value(project):
    add_parts("""
        from collections.abc import Callable
        class Typed:
            def __init__(self, dtype: torch.dtype, device: torch.device, act: Callable):
                vars(self).update(locals())
            def after_step(self, trainer): pass
    """)
    variant("""
        structure: {builder: {loss: {class: CrossEntropyLoss, weight: [1.0, 2.0]}}}
        hooks: [{class: Typed, dtype: torch.float16, device: cpu, act: torch.relu}]
    """)
    built = ExperimentConfig(write("again.yaml", ExperimentConfig("variant.yaml").yaml())).build()
    assert built.structure.builder.loss.weight.tolist() == [1, 2]
    assert (built.hooks[0].dtype, built.hooks[0].device.type, built.hooks[0].act) == (
        torch.half,
        "cpu",
        torch.relu,
    )


def test_an_augmenters_mapping_changes_by_key_and_a_respelt_class_keeps_its_arguments():
    height, respelt = "test_data.processes.0.augmenter_args.Resize.height=320", "torch.optim.AdamW"
    resolved = config("receipts", height, f"train.scheduler.optimizer={respelt}")
    assert resolved["define"][1]["processes"][0]["augmenter_args"] == [["Resize", {"height": 320}]]
    assert resolved["train"]["scheduler"]["optimizer_args"] == {"lr": 0.006}


def test_a_definition_that_is_called_task_is_reached_by_placeholders_and_overrides(project):
    file = variant("define: [{name: task, size: 4}]\ntrain: {epochs: '${task.size}'}")
    assert labrig.load(file, ["task.size=6"]).config["train"]["epochs"] == 6
