"""What is said about habits from Lightning, transformers and Hydra."""

import pytest

from concern.config.advice import paths_accepting_key
from concern.other_tools import CALLBACK_METHODS, SETTINGS
from experiment.config import ExperimentConfig
from experiment.experiment import Experiment
from experiment.training.hooks import POINTS
from tests.support import add_parts, mistakes, only_mistake, variant, write


@pytest.mark.parametrize(
    ("override", "fix"),
    [
        ("train.gradient_clip_val=1", "use `train.clip_norm`"),
        ("trainer.max_epochs=3", "use `train.epochs`"),
        ("train.model_saver.save_top_k=1", "use `train.model_saver.keep_last`"),
        ("callbacks=[Interrupt]", "use `hooks` at the top level"),
        ("defaults=[base]", "use `import` at the top level"),
        ("structure.builder.model.max_steps=3", "choose from"),
        ("structure.builder.model._target_=Net", "write `class` in place of `_target_`"),
        ("hooks=[{_target_: Interrupt}]", "write `class` in place of `_target_`"),
        ("precision=bf16-mixed", "write `bf16`"),
        ("seed=${oc.env:SEED,1}", "write `${env:SEED,1}`"),
        ("+train.epochs=3", "leave out the `+`"),
        ("~train.clip_norm", "write `train.clip_norm=null`"),
        ("seed=0,1", "`labrig sweep FILE seed=0,1`"),
        ("train.scheduler.optimizer=SGD,Adam", "`labrig sweep FILE train.scheduler.optimizer=SGD,Adam`"),
        ("hooks=Interrupt,Interrupt", "write a list in brackets"),
    ],
)
def test_a_habit_is_answered_with_our_spelling(project, override, fix):
    assert fix in only_mistake("points.yaml", override)


def test_the_hints_name_what_exists():
    for path in (tuple(ours.split(".")) for ours in SETTINGS.values() if "." in ours):
        assert path in paths_accepting_key(path[-1], Experiment, (), depth=3)
    assert set(CALLBACK_METHODS.values()) == {*POINTS, "state_dict", "load_state_dict"}


@pytest.mark.parametrize("group", ["model", "trainer", "points"])
def test_a_config_group_leads_to_its_file(project, group):
    file = write("conf/base.yaml", "import: [../points.yaml]")
    assert "big.yaml" not in str(mistakes(file, f"{group}=big")[0])
    write(f"conf/{group}/big.yaml", "seed: 1")
    assert f"write `conf/{group}/big.yaml` in place of" in only_mistake(file, f"{group}=big")


def test_a_missing_python_file_is_shown_where_it_was_looked_for(project):
    part = write("model/mine.yaml", "structure: {builder: {model: {class: ./parts.py:Net, width: 4}}}")
    told = only_mistake(["points.yaml", part])
    assert f"there is no Python file {project / 'model/parts.py'}" in told
    assert "write `../parts.py`" in told
    assert "did you mean `parts.py`" in only_mistake("points.yaml", "structure.builder.model=prats.py:Net")


def test_a_callbacks_leftover_methods_are_refused_if_nothing_takes_their_place(project):
    add_parts("""
        class Ported:
            def after_step(self, trainer): self.count_step()
            def count_step(self): pass
            def on_train_epoch_end(self, trainer, module): pass
            def on_exception(self, trainer, module, error): pass
        class ForBoth(Ported):
            def after_epoch(self, trainer): pass
    """)
    assert "never calls Ported.on_train_epoch_end" in only_mistake(variant("hooks: [Ported]"))
    write("old/run.json", '{"status": "finished"}')
    stored = write("old/config.yaml", "import: [../points.yaml]\nhooks: [Ported]")
    assert len(ExperimentConfig(stored).document.warnings) == 2
    without_twin, with_twin = ExperimentConfig(variant("hooks: [ForBoth]")).document.warnings
    assert "ForBoth.on_exception" in without_twin.problem
    assert with_twin.problem == "the loop never calls ForBoth.on_train_epoch_end"
    assert with_twin.fix == "move its code to `after_epoch`, or rename it if the hook calls it itself"
