import csv
import json
import signal
import statistics
from collections import Counter
from pathlib import Path

from hypothesis import given
from hypothesis import strategies as st

from experiment.config import ExperimentConfig
from experiment.reporting.comparison import Comparison
from experiment.reporting.comparison_page import ComparisonPage
from experiment.reporting.page import write_report
from experiment.reporting.runs import find_runs
from experiment.tuning.values import split_values
from experiment.workflows.folds import folds_of
from tests.support import add_parts, command, same, train, weights

RATE = "train.scheduler.optimizer_args.lr"


def test_only_the_settings_that_differ_are_shown_and_the_best_run_comes_first(project):
    scores = {
        (rate, seed): train(f"{RATE}={rate}", f"seed={seed}", "train.epochs=1").scores["dev"]["accuracy"]
        for rate, seed in [("1e-4", 0), ("0.0001", 1), ("0.1", 0), ("0.1", 1)]
    }
    told = json.loads(command("compare", "workspace", "workspace/points/version_0", "--json").stdout)
    assert [run["scores"]["dev/accuracy"] for run in told["runs"]] == sorted(scores.values(), reverse=True)
    assert {key for run in told["runs"] for key in run["settings"]} == {"seed", RATE}
    fast, slow = told["over_seeds"]
    both = [scores["1e-4", 0], scores["0.0001", 1]]
    assert (fast["settings"], slow["settings"], slow["seeds"]) == ({RATE: 0.1}, {RATE: 0.0001}, 2)
    assert (slow["mean"]["dev/accuracy"], slow["std"]["dev/accuracy"]) == (
        statistics.mean(both),
        statistics.stdev(both),
    )
    text = command("compare", "workspace/points").stdout
    assert text.split()[:5] == ["run", "status", "step", "seed", "lr"]
    assert f"{statistics.mean(both):.4f} ± {statistics.stdev(both):.4f}" in text


def test_no_cell_is_a_formula(project):
    for name, score in (("=1+1", -0.5), ("@SUM(A1)", -0.25)):
        measurer = f"structure.measurer={{class: Scripted, scores: [{score}], name: '{name}'}}"
        train(f"name={name}", "logger.log_dir=.", "train.steps=1", measurer)
    cells = [cell for row in csv.reader(command("compare", ".", "--csv").stdout.splitlines()) for cell in row]
    assert {"'=1+1/version_0", "'=1+1", "'@SUM(A1)", "-0.5"} <= set(cells)
    assert not [cell for cell in cells if cell.startswith(("=", "@", "+"))]


@given(
    st.lists(st.sampled_from(["0.1", "[1, [2,3]]", "{a: 1, b: 'x]'}", '"a,b"', "it's", "'c,d'"]), min_size=1)
)
def test_commas_in_brackets_and_quotes_do_not_split(values):
    assert split_values(",".join(values)) == values


def test_every_point_is_checked_before_the_first_trains(project):
    told = command("sweep", "points.yaml", "points.size=160,many", f"{RATE}=0.1,-1", status=2).stderr
    assert told.count("fix:") == 2 and "at: size=many,lr=0.1 and 1 more" in told
    assert "does a flag win" in command("sweep", "points.yaml", "seed=0,1", "--seed", 3, status=2).stderr
    assert f"write {RATE}=1,2" in command("sweep", "points.yaml", "--lr", "1,2", status=2).stderr
    assert not Path("workspace").exists()


def test_an_interrupted_sweep_goes_on_and_a_failed_point_stops_no_other(project):
    add_parts("""
        class Diary:
            def after_step(self, trainer):
                point = (trainer.model.first.out_features, trainer.experiment.seed)
                if point == (4, 1) and Path("broken").exists():
                    raise ValueError("broken")
                with open("steps.txt", "a") as file:
                    print(*point, trainer.step, file=file)
                if (point, trainer.step) == ((8, 0), 7):
                    os.kill(os.getppid(), signal.SIGTERM)
                    time.sleep(0.5)
    """)
    words = [
        "sweep",
        "points.yaml",
        "structure.builder.model.width=4,8",
        "seed=0,1",
        "hooks=[Diary]",
        "--epochs",
        1,
    ]
    Path("broken").touch()
    assert "stopped at point 3" in command(*words, status=128 + signal.SIGTERM).stderr
    Path("broken").unlink()
    done = command(*words, "--json", "--num-workers", 0)
    assert done.stderr.count("has finished already") == 1
    steps = Counter(Path("steps.txt").read_text().splitlines())
    assert (len(steps), set(steps.values())) == (4 * 20, {1})
    told = json.loads(done.stdout)
    assert [group["seeds"] for group in told["over_seeds"]] == [2, 2]
    straight = train("structure.builder.model.width=8", "seed=0", "train.epochs=1")
    assert same(
        weights(straight.folder), weights(next(Path("workspace").glob("*width=8,seed=0_*/version_0")))
    )


def test_a_users_arguments_named_fold_or_num_workers_make_other_experiments(project):
    add_parts("""
        class Crowd(Points):
            def __init__(self, size: int, fold: int = 0, folds: int = 2, num_workers: int = 1):
                super().__init__(size)
    """)
    dataset = "points={class: Crowd, size: 8, fold: 0, folds: 2, num_workers: 1}"
    for change in ("seed=0", "seed=1", "points.fold=1", "points.num_workers=2"):
        train(dataset, change, "train.steps=1", "logger.tensorboard=false")
    groups = Comparison(find_runs(Path("workspace"))).repeat_statistics()
    seed_counts = {tuple(group["settings"].values()): group["seeds"] for group in groups}
    assert seed_counts == {(0, 1): 2, (1, 1): 1, (0, 2): 1}


def test_the_folds_of_a_subclass_are_known_from_what_its_run_recorded(project):
    add_parts("""
        from data.splitting import SplitDataset

        class Rest(SplitDataset):
            def __init__(self, dataset, fold: int, folds: int):
                super().__init__(dataset, "rest", folds=folds, fold=fold)
    """)
    for fold in (0, 1):
        overrides = [f"train.data_loader.dataset={{class: Rest, dataset: ^points, fold: {fold}, folds: 2}}"]
        folds = folds_of(ExperimentConfig("points.yaml", overrides))
        assert folds == {"train.data_loader.dataset.fold": fold}
        train(*overrides, "train.steps=1", "logger.tensorboard=false")
    (group,) = Comparison(find_runs(Path("workspace"))).repeat_statistics()
    assert (group["folds"], group["seeds"]) == (2, 1)


def test_runs_that_do_not_say_which_way_their_score_is_better_get_no_order(project):
    for score in (0.25, 0.5):
        measurer = f"structure.measurer={{class: Scripted, scores: [{score}]}}"
        file = train(measurer, "train.steps=1", "train.model_saver.mode=min").folder / "run.json"
        info = json.loads(file.read_text())
        del info["best"]["mode"]
        file.write_text(json.dumps(info))
    comparison = Comparison(find_runs(Path("workspace")))
    assert [run.folder.name for run in comparison.runs] == ["version_0", "version_1"]
    assert "have no order" in ComparisonPage(comparison).html("runs")
    assert "highest" not in write_report(file.parent).read_text()
