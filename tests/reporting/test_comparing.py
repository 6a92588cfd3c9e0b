import csv
import json
import signal
import statistics
from collections import Counter
from pathlib import Path

from hypothesis import given
from hypothesis import strategies as st

from experiment.tuning.sweep import split_values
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
