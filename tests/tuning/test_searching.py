import json
import os
from pathlib import Path

import optuna
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from optuna.trial import TrialState, create_trial

import labrig
from concern.config.mistakes import ConfigError
from concern.errors import InputError
from experiment.config import ExperimentConfig
from experiment.migrations.searches import settings_in_old_digest
from experiment.run.differences import settings_of
from experiment.tuning import search_check, study
from experiment.tuning.jobs import divide_machine
from experiment.tuning.search import Search
from experiment.tuning.search_check import check_search
from experiment.tuning.space import Space
from experiment.tuning.variant_file import write_variant
from tests.forked import run_script
from tests.support import LABRIG, add_parts, assert_same_run, command, resumed_at, rows, train, variant

RATE, WIDTH = "train.scheduler.optimizer_args.lr", "structure.builder.model.width"
SHORT = [
    "train.steps=12",
    "validation.interval=4",
    "train.model_saver.save_interval=3",
    "logger.tensorboard=false",
]
PARTS = '''
    class Loss:
        def validate_measure(self, batch, output):
            return nn.functional.cross_entropy(output, batch["y"]).item()

        def gather_measure(self, raws, logger):
            return {"loss": np.mean(raws)}


    class Mishap:
        """Kills its process once at each point that the file `kills` lists."""

        def __init__(self, kind: str = "none"):
            self.kind = kind

        def kill_if_listed(self, point):
            kills = Path("kills").read_text().split() if Path("kills").exists() else []
            if point in kills:
                Path("kills").write_text(" ".join(set(kills) - {point}))
                os.kill(os.getpid(), signal.SIGKILL)

        def before_step(self, trainer):
            self.kill_if_listed(f"{trainer.experiment.tag}:{trainer.step}")
            if self.kind == "memory":
                torch.empty(2**60, dtype=torch.uint8)
            elif self.kind == "killed":
                os.kill(os.getpid(), signal.SIGKILL)
            elif self.kind == "nan":
                trainer.model.first.weight.data.fill_(torch.nan)
            elif self.kind == "bug" and not Path("mended").exists():
                raise KeyError("bug")

        def after_train(self, trainer):
            self.kill_if_listed(f"{trainer.experiment.tag}:end")
'''


@pytest.fixture(autouse=True)
def parts(project):
    add_parts(PARTS)


def open_search(*words, count, url=None):
    checked = check_search([*SHORT, *words], lambda overrides: ExperimentConfig("points.yaml", overrides))
    return Search(checked, count, url, may_prune=True)


def train_job(job):
    """As a search does, but in a process that has torch imported already."""
    words = [LABRIG, "train", "points.yaml", *job.arguments, "--resume=auto"]
    return run_script(words, os.environ | job.environment, 120).returncode


def finish(search):
    while job := search.next_job():
        job.on_exit(train_job(job))
    return search


def outcomes(search):
    return [(one.params, one.state, one.value, one.intermediate_values) for one in search.study.trials()]


def test_a_search_that_is_killed_has_the_trials_and_bits_of_one_that_is_not():
    words = [f"{RATE}=log(1e-4,1)", "structure.measurer=Loss", "hooks=[Mishap]"]
    straight = finish(open_search(*words, "logger.log_dir=straight", count=8))
    states = [one.state for one in straight.study.trials()]
    assert set(states[:5]) == {TrialState.COMPLETE}
    pruned = states.index(TrialState.PRUNED)
    info = straight.run_info(pruned)
    assert (info["status"], info["step"]) == ("pruned", 4)
    lowest = min(row["loss"] for one in range(8) for row in rows(straight.run_of(one), "dev"))
    assert straight.best_trial().user_attrs["score"] == ["dev/loss", lowest]

    Path("kills").write_text(f"trial_0:7 trial_1:end trial_{pruned}:end")
    open_search(*words, count=8).locks.lock_next_trial(
        8, []
    ).release()  # before the first trial has its settings
    while job := (search := open_search(*words, count=8)).next_job():
        train_job(job)
        del job  # the search never hears how the process ended, and loses its lock
    assert Path("kills").read_text() == ""
    assert outcomes(search) == outcomes(straight)
    assert resumed_at(search.run_of(0)) == [6]
    assert_same_run(search.run_of(0), straight.run_of(0))
    assert rows(search.run_of(pruned)) == rows(straight.run_of(pruned))
    assert search.run_info(pruned)["status"] == "pruned"

    resumed = train("train.checkpoint.resume=auto", file=search.run_of(pruned))
    assert (resumed.status, resumed.step) == ("finished", 12)


def test_no_failure_stops_the_rest_and_only_errors_are_tried_again():
    words = ["hooks=[{class: Mishap}]", "hooks.0.kind=memory,killed,nan,bug,none"]
    search = finish(open_search(*words, count=40))
    ends = {
        one.params["hooks.0.kind"]: one.user_attrs.get("failure", one.state.name) for one in search.trials()
    }
    assert ends == {
        "memory": "it ran out of memory",
        "killed": "it was killed 3 times, as for lack of memory",
        "nan": "it diverged",
        "bug": "RUNNING",
        "none": "COMPLETE",
    }
    (open_trial,) = search.trials_with_errors
    Path("mended").touch()
    again = open_search(*words, count=40)
    job = again.next_job()
    assert again.next_job() is None
    assert not job.on_exit(train_job(job))
    assert again.study.trial(open_trial).state == TrialState.COMPLETE


@pytest.mark.parametrize("url", [None, "sqlite:///study.db"])
def test_machines_share_the_trials_and_take_over_those_that_they_have_the_runs_of(url):
    word = f"{RATE}=log(1e-3,1)"
    here, beside = (open_search(word, count=3, url=url) for _ in range(2))
    jobs = [here.next_job(), beside.next_job(), here.next_job()]
    assert [job.label for job in jobs] == ["trial 0", "trial 1", "trial 2"]
    assert len({tuple(job.arguments) for job in jobs}) == 3 and beside.next_job() is None
    del jobs[0]
    if url:
        elsewhere = open_search(word, "logger.log_dir=other", count=4, url=url)
        assert elsewhere.next_job().label == "trial 3"
    assert beside.next_job().label == "trial 0"


@pytest.mark.parametrize("ending", [b'\n{"op_code":', b"", b"\n\n \n"])
def test_the_journal_survives_a_line_that_was_cut_short_or_an_editor(ending):
    search = open_search(f"{RATE}=log(1e-3,1)", count=2)
    search.next_job()
    stored, journal = outcomes(search), search.checked.folder / "optuna.log"
    journal.write_bytes(journal.read_bytes().rstrip() + ending)
    again = open_search(f"{RATE}=log(1e-3,1)", count=2)
    assert outcomes(again) == stored
    again.study.set_attribute(0, "written", True)
    assert open_search(f"{RATE}=log(1e-3,1)", count=2).study.trial(0).user_attrs["written"]


def test_a_run_of_other_settings_is_not_taken_for_a_trial():
    search = open_search(f"{RATE}=log(1e-3,1)", count=1)
    train(
        *search.next_job().arguments[:-2],
        f"{RATE}=2",
        f"logger.log_dir={search.checked.folder}",
        "tag=trial_0",
    )
    with pytest.raises(InputError, match="has other settings than trial 0"):
        search.next_job()


def test_the_command_ends_with_a_table_a_file_of_the_best_settings_and_a_page():
    words = ["search", "points.yaml", f"{RATE}=log(1e-3,1)", "points.size=int(40,80)", *SHORT, "--trials", 2]
    told = json.loads(command(*words, "--jobs", 2, "--json", "--seed", 5).stdout)["runs"]
    best = Path(told[0]["run"])
    assert [run["status"] for run in told] == ["finished"] * 2
    assert best.parent.name in (best.parent.parent / "report.html").read_text()
    file = best.parent.parent / "best.yaml"
    assert "Accuracy" not in file.read_text()
    assert_same_run(train(file=file).folder, best)

    again = command(*words, "--csv", "--seed", 5)
    assert "which has 2 finished" in again.stderr and "\ntrial " not in again.stderr
    assert len(again.stdout.splitlines()) == 3
    assert len(json.loads(command("compare", "workspace", "--json").stdout)["runs"]) == 3


@pytest.mark.parametrize(
    ("word", "told", "column"),
    [
        ("structure.builder.model.wdth=int(4,8)", "did you mean `width`", 25),
        (f"{WIDTH}=uniform(4,8)", "use `int(low,high)`", 31),
        (f"{WIDTH}=int(4.5,8)", "not a whole number", 31),
        ("train.ema=null,0.9,1.5", "below 1", 20),
        ("train.ema=uniform(0.9, 1)", "below 1", 24),
        ("train.ema=log(0,0.5)", "lies above 0", 11),
        ("train.ema=uniform(0.9,0.1)", "not below the second", 11),
        ("train.ema=uniform(0.1,0.9", "takes two numbers", 11),
        ("train.ema=uniform(0.1,.nan)", "too large", 11),
        ("train.ema=interval(0.1,0.9)", "write `uniform(low,high)`", 11),
        ("train.ema=0.5,", "empty", 11),
        ("train.ema=0.5,5e-1", "the same experiment", 11),
        ("hooks=[{class: Mishap, kind: int(1,2)}]", "its own path", 7),
        ("seed=0,1", "the lucky one", 6),
    ],
)
def test_a_wrong_range_is_told_with_its_place(word, told, column):
    with pytest.raises(ConfigError) as caught:
        open_search(word, f"{RATE}=log(1e-3,1)", count=1)
    (mistake,) = caught.value.mistakes
    assert told in str(mistake) and (mistake.origin.source.text, mistake.origin.column) == (word, column)
    assert not Path("workspace").exists()


def test_a_rate_that_the_schedule_overrules_is_not_searched():
    schedule = "train.scheduler.learning_rate={class: OneCycleLR, max_lr: 0.01}"
    with pytest.raises(ConfigError, match=r"search `train\.scheduler\.learning_rate\.max_lr`"):
        open_search(f"{RATE}=log(1e-3,1)", schedule, count=1)


@pytest.mark.parametrize("urls", [(None, "sqlite:///study.db"), ("sqlite:///study.db", None)])
def test_a_search_keeps_its_storage(urls):
    open_search(f"{WIDTH}=logint(4,64)", count=1, url=urls[0]).next_job()
    with pytest.raises(InputError, match="--storage"):
        open_search(f"{WIDTH}=logint(4,64)", count=1, url=urls[1])


def test_a_search_keeps_its_name_when_it_is_typed_otherwise_or_moved(project, monkeypatch):
    def name(*words):
        return open_search(*words, count=1).checked.folder.name

    first = name(f"{RATE}=log(1e-3,1)", "points.size=40,80")
    assert name("points.size=40,80", f"{RATE}= LOG( 0.001, 1.0 )") == first
    assert name(f"{RATE}=log(1e-3,2)", "points.size=40,80") != first
    monkeypatch.chdir(project.rename(project.with_name("moved")))
    assert name(f"{RATE}=log(1e-3,1)", "points.size=40,80") == first


@given(st.sampled_from(["log", "uniform"]), st.floats(1e-12, 1e9), st.floats(1e-6, 1e6), st.floats(0, 1))
def test_a_rounded_value_stays_in_its_range_and_near_the_one_drawn(kind, low, spread, place):
    high = low * (1 + spread)
    (dimension,) = Space([f"a={kind}({low!r},{high!r})"]).dimensions
    drawn = min(low + (high - low) * place, high)
    assert low <= dimension.round_value(drawn) <= high
    assert abs(dimension.round_value(drawn) - drawn) <= (high - low) / 1000


def test_the_sampler_learns_from_scores_and_failures_and_repeats_nothing():
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    (dimension,) = dimensions = Space(["x=int(0,99)"]).dimensions
    trials = []
    for number in range(30):
        chosen = study.choose_values(dimensions, trials, number)
        outcome = {"state": TrialState.FAIL} if chosen["x"] > 60 else {"value": -abs(chosen["x"] - 30)}
        trials.append(
            create_trial(params=chosen, distributions={"x": study.distribution_of(dimension)}, **outcome)
        )
    drawn = [one.params["x"] for one in trials]
    assert len(set(drawn)) == 30 and sum(abs(x - 30) < 15 for x in drawn[10:]) >= 12


@pytest.mark.parametrize(
    ("overrides", "is_small"),
    [
        (["train.scheduler.learning_rate=MultiStepLR", "train.scheduler.learning_rate.milestones=[1]"], True),
        (["hooks.0.kind='<b>: #1'", "points.size=${train.epochs}"], True),
        (["hooks=[Mishap, Mishap]", "hooks.1.kind=nan"], True),
        (["hooks=[Mishap, Interrupt]", "hooks.Mishap.kind=nan"], False),
    ],
)
def test_the_file_of_the_best_settings_is_the_same_experiment(overrides, is_small):
    file = variant("hooks: [{class: Mishap}]")
    write_variant(ExperimentConfig(file, overrides), Path("best.yaml").absolute(), "")
    assert ("import:" in Path("best.yaml").read_text()) == is_small
    assert labrig.load("best.yaml").config == labrig.load(file, [*overrides, "name=variant_best"]).config


@pytest.mark.parametrize(
    ("jobs", "each", "expected"),
    [(2, None, ["4,5", "6,7"]), (3, None, ["4", "5", "6"]), (5, None, [*"45674"]), (2, 1, ["4", "5"])],
)
def test_jobs_share_out_the_visible_gpus(monkeypatch, jobs, each, expected):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "4,5,6,7")
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 4)
    allocations = divide_machine(jobs, "auto", each, 10)
    assert [resources.environment["CUDA_VISIBLE_DEVICES"] for resources in allocations] == expected
    assert len({resources.flags[-1] for resources in allocations}) == jobs  # each has its own port


def test_a_fold_is_known_by_its_dataset_and_not_by_its_name():
    add_parts("""
        class Folded(Net):
            def __init__(self, width: int, fold: bool = False):
                super().__init__(width)
    """)
    model = "structure.builder.model={class: Folded, width: 4}"
    assert open_search(model, "structure.builder.model.fold=false,true", count=2).trial_count == 2
    split = "{class: SplitDataset, dataset: ^points, part: rest, folds: 3, fold: '${cmd.number}'}"
    with pytest.raises(ConfigError, match="the lucky one"):
        open_search(f"train.data_loader.dataset={split}", "cmd.number=0,1", count=2)


def test_a_search_whose_old_name_left_out_a_users_argument_goes_on_only_with_that_value(monkeypatch):
    add_parts("""
        class Crowd(Points):
            def __init__(self, size: int, num_workers: int):
                super().__init__(size)
    """)

    def search_with(num_workers):
        dataset = f"points={{class: Crowd, size: 16, num_workers: {num_workers}}}"
        return open_search(dataset, f"{RATE}=log(1e-3,1)", count=1)

    def old_settings(config_text, relocate=str):
        return settings_in_old_digest(settings_of(config_text, relocate))

    with monkeypatch.context() as patch:
        patch.setattr(search_check, "essential_settings", old_settings)
        old_folder = finish(search_with(3)).checked.folder
    assert search_with(3).checked.folder == old_folder and search_with(3).next_job() is None
    assert search_with(5).checked.folder != old_folder


@pytest.mark.parametrize(("long_trials", "is_pruned"), [(1, False), (2, False), (5, True)])
def test_a_trial_is_pruned_only_against_five_that_ran_as_far(project, long_trials, is_pruned):
    trials = study.Study(project, None)
    curves = [[0.1, 0.2]] * 4 + [[0.7, 0.8, 0.9]] * long_trials + [[0.4, 0.5, 0.6]]
    for number, curve in enumerate(curves):
        trials.add_trial()
        for validation, score in enumerate(curve, 1):
            trials.report_validation(number, validation, score)
        if number < len(curves) - 1:
            trials.end_trial(number, TrialState.COMPLETE, curve[-1])
    assert trials.should_prune(number, 3, True) == trials.should_prune(number, 3, False) == is_pruned
