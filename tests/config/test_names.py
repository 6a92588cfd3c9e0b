"""How a user names a class, a module, an attribute or a key does not change what a file means."""

import pytest
import torch

from experiment.config import ExperimentConfig
from tests.support import add_parts, variant, write

pytestmark = pytest.mark.usefixtures("project")

PROBE = """
    class Probe:
        def __init__(self, value=None):
            self.value = value

        def after_step(self, trainer): ...
"""


def hook(*overrides, file="points.yaml"):
    """Return the first hook of the experiment, built."""
    config = ExperimentConfig(file, overrides[0] if isinstance(overrides[0], dict) else overrides)
    return config.construction.build(config.document.plan.arguments["hooks"])[0]


def probed(value, *overrides):
    """Return what `value`, written as YAML, becomes in an argument without an annotation."""
    add_parts(PROBE)
    file = variant(f"hooks: [{{class: Probe, value: {value}}}]")
    return hook("seed=0", *overrides, file=file).value


def test_a_class_called_module_keeps_its_arguments():
    add_parts("class Module:\n    def __init__(self, width: int): self.width = width")
    assert probed("{class: Module, width: 3}").width == 3


@pytest.mark.parametrize("name", ["tower.wide", "shapes.tower.wide", "./shapes.py:tower.wide"])
def test_a_classmethod_of_a_class_in_lower_case_is_found(name):
    code = "class tower:\n    @classmethod\n    def wide(cls, width: int): return [width]"
    write("shapes.py", code)
    add_parts(code)
    assert probed(f"{{class: '{name}', width: 3}}") == [3]


def test_a_class_in_a_module_of_the_same_name_is_found():
    write("Tower.py", "class Tower:\n    def __init__(self, width: int): self.width = width")
    file = variant("package: [./Tower.py]\nhooks: [{class: Probe, value: {class: Tower.Tower, width: 3}}]")
    add_parts(PROBE)
    assert hook("seed=0", file=file).value.width == 3


def test_a_slot_settles_a_class_from_a_module_whose_name_starts_with_torch():
    write("torch_tools.py", "class Options:\n    def __init__(self, width: int): self.width = width")
    add_parts("""
        from torch_tools import Options

        class Tool:
            def __init__(self, options: Options): self.options = options
    """)
    assert probed("{class: Tool, options: {width: 3}}").options.width == 3


def test_an_argument_with_a_capital_letter_changes_a_named_call():
    assert probed("[Blur, {T: 1, k: 2}]", "hooks.0.value.T=5") == ["Blur", {"T": 5, "k": 2}]


def test_an_item_whose_class_is_in_lower_case_is_removed_by_its_name():
    assert probed("[blur, {k: 2}]", "hooks.0.value.blur=null") == [{"k": 2}]


@pytest.mark.parametrize(("name", "width"), [("other.Sized", 1), ("./parts.py:Sized", 3), ("parts.Sized", 3)])
def test_arguments_stay_only_if_the_new_name_finds_the_same_class(name, width):
    code = "class Sized:\n    def __init__(self, width: int = 1): self.width = width"
    write("other.py", code)
    add_parts(code)
    assert probed("{class: Sized, width: 3}", f"hooks.0.value.class={name}").width == width


@pytest.mark.parametrize(("name", "keys"), [("torch.optim.SGD", {"lr", "momentum"}), ("mine.SGD", set())])
def test_a_later_file_keeps_optimizer_args_only_with_the_same_optimizer(name, keys):
    write("mine.py", "import torch\nclass SGD(torch.optim.SGD): ...")
    file = variant("train: {scheduler: {optimizer: SGD, optimizer_args: {lr: 0.1, momentum: 0.9}}}")
    later = write("later.yaml", f"{{import: [variant.yaml], train: {{scheduler: {{optimizer: {name}}}}}}}")
    assert ExperimentConfig(later).settings.at_path("train.scheduler.optimizer").arguments.keys() == keys
    overridden = ExperimentConfig(file, [f"train.scheduler.optimizer={name}"])
    assert overridden.settings.at_path("train.scheduler.optimizer").arguments.keys() == {"lr", "momentum"}


def test_attributes_that_built_ins_use_for_the_check_mean_nothing_on_a_users_class():
    add_parts("""
        class Poll:
            alternatives = ("left", "right")
            required_unless = "never"

            def __init__(self, left: int = 0, right: int = 0): self.votes = left, right

            def objections(self): return ["too late"]
    """)
    assert probed("{class: Poll, left: 1}", "hooks.0.value.right=2").votes == (1, 2)


def test_a_mixins_states_are_not_a_configurables():
    add_parts("""
        from concern.config import Configurable, State

        class Machine:
            states = ["on", "off"]

        class Switch(Machine, Configurable):
            level = State(default=1)
    """)
    assert probed("{class: Switch, level: 3}").level == 3


def test_an_object_with_an_empty_shape_is_not_taken_for_a_number():
    class Space:
        shape = ()

    add_parts(PROBE)
    space = Space()
    assert hook({"hooks": [{"class": "Probe", "value": space}]}).value is space


def test_a_subclass_of_tensor_reaches_a_tensor_argument_as_it_is():
    class Weights(torch.Tensor): ...

    add_parts("""
        class Weighted:
            def __init__(self, weights: torch.Tensor): self.weights = weights

            def after_step(self, trainer): ...
    """)
    weights = torch.ones(2, dtype=torch.float64).as_subclass(Weights)
    assert hook({"hooks": [{"class": "Weighted", "weights": weights}]}).weights is weights


@pytest.mark.parametrize("module", ["data", "training"])
def test_a_users_file_with_the_name_of_a_db_folder_is_loaded(module):
    write(f"{module}.py", PROBE)
    file = variant(f"package: [{module}]\nhooks: [{{class: Probe, value: 3}}]")
    assert hook("seed=0", file=file).value == 3


def test_a_users_module_that_a_db_name_hides_is_pointed_out():
    write("experiment.py", "raise SystemExit")
    file = variant("package: [experiment]")
    (warning,) = ExperimentConfig(file).document.warnings
    assert "means the built-ins and not experiment.py" in warning.problem
    write("concern/config.py", "")  # As in a checkout of DB.
    assert not ExperimentConfig(file).document.warnings
