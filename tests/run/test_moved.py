"""Run folders, workspaces and projects that were moved, renamed or copied."""

import json
import shlex
import shutil
import signal
from pathlib import Path

import pytest

import labrig
from experiment.config import ExperimentConfig
from experiment.tuning.sweep import check_sweep
from tests.support import (
    AUTO,
    ROOT,
    RUN,
    add_parts,
    assert_same_run,
    checkpoint,
    command,
    resumed_at,
    train,
    write,
)


def contents(folder):
    return {file: file.read_bytes() for file in Path(folder).rglob("*") if file.is_file()}


def move(source, target):
    Path(target).parent.mkdir(parents=True, exist_ok=True)
    return Path(source).rename(target)


@pytest.mark.parametrize(
    "place", ["workspace/old/version_0", "workspace/points/kept", "kept", "a/points/version_7"]
)
@pytest.mark.parametrize("options", [[], ["tag=t", "logger.log_dir=runs"]], ids=["plain", "tagged"])
def test_a_moved_run_is_resumed_and_scored_and_the_one_in_its_old_place_is_not(stopped_at, place, options):
    moved = move(stopped_at(25, *options).folder, place).absolute()
    other = train(*options).folder
    before = contents(other)
    assert train(AUTO, file=moved).folder == moved
    assert labrig.load(moved).evaluate().checkpoint == moved / "model/final"
    assert resumed_at(moved) == [25] and contents(other) == before
    assert_same_run(moved, other)


def test_versions_are_found_and_made_beside_a_renamed_run(project):
    train("train.steps=20")
    home = move("workspace/points", "workspace/old").absolute()
    train("train.steps=1")
    assert (
        train(
            f"train.checkpoint.resume={home}/version_0/model/model_epoch_0_minibatch_10",
            file=home / "version_0",
        ).folder
        == home / "version_1"
    )
    assert labrig.load(home / "version_1", ["version=0"]).evaluate().folder == home / "version_0"
    assert train("tag=t", AUTO, file=home / "version_0").folder == project / "workspace/points_t/version_0"
    assert train("logger.log_dir=b", file=home / "version_0").folder == project / "b/points/version_0"


def test_the_command_that_resumes_finds_the_moved_run(stopped_at, monkeypatch):
    moved = move(stopped_at(5).folder, "workspace/old/version_0")
    train("train.steps=1")
    monkeypatch.setenv("STOP_AT", "9")
    told = command(
        "train", "points.yaml", "hooks=[Interrupt]", "--resume", moved, status=128 + signal.SIGUSR1
    )
    words = shlex.split(told.stdout)
    command(*words[words.index("train") :])
    assert (resumed_at(moved), resumed_at(RUN)) == ([5, 9], [])


@pytest.mark.parametrize("carry", [shutil.move, shutil.copytree])
@pytest.mark.parametrize("root", ["workspace", "out/runs"])
def test_a_run_uses_the_files_of_the_project_that_it_is_now_in(
    stopped_at, tmp_path, monkeypatch, carry, root
):
    options = ["points={class: parts.Watched, size: 160, log: loaded}", f"logger.log_dir={root}"]
    run = stopped_at(25, *options).folder.relative_to(Path.cwd())
    monkeypatch.chdir(tmp_path)
    carry("project", "new")
    before = contents("project")
    result = train(AUTO, file="new" / run)
    assert (result.folder, resumed_at(result.folder)) == (tmp_path / "new" / run, [25])
    assert contents("project") == before
    assert str(tmp_path / "project") not in (result.folder / "config.yaml").read_text()
    assert "the project was moved or copied" in (result.folder / "output.log").read_text()


def test_a_workspace_that_is_a_link_has_not_moved(project, tmp_path):
    write(tmp_path / "disk/parts.py", "raise SystemExit('another project')")
    (tmp_path / "disk/workspace").mkdir()
    Path("workspace").symlink_to(tmp_path / "disk/workspace")
    train("train.steps=1")
    assert labrig.load(tmp_path / "disk" / RUN).evaluate().step == 1


def test_a_users_own_config_yaml_beside_a_run_json_is_no_run(project):
    write("run.json", "{}")
    shutil.copy("points.yaml", "config.yaml")
    assert train(AUTO, "train.steps=1", file="config.yaml").folder == project / "workspace/config/version_0"


def test_predict_and_export_take_the_weights_of_the_renamed_run(project):
    stored, run = ROOT / "tests/stored/format_1/detector", Path("workspace/old/version_0")
    write(run / "run.json", '{"status": "finished"}')
    write(run / "config.yaml", checkpoint(stored / "checkpoint")["config"])
    (run / "model").mkdir()
    shutil.copy(stored / "checkpoint", run / "model/final")
    command("predict", run, stored / "page.png")
    command("export", run, "-o", "model.safetensors")
    assert Path("demo_results/res_page.txt").read_text() and Path("model.safetensors").exists()


def test_a_sweep_goes_on_in_a_moved_project_and_compare_finds_renamed_runs(project, tmp_path, monkeypatch):
    def sweep(steps):
        return check_sweep(
            ["seed=0,1", f"train.steps={steps}"], lambda overrides: ExperimentConfig("points.yaml", overrides)
        )

    points = sweep(1)
    for point in points:
        train(*point.overrides, f"tag={point.tag}")
    monkeypatch.chdir(project.rename(tmp_path / "new"))
    assert [(one.tag, one.status) for one in sweep(1)] == [(one.tag, "finished") for one in points]
    assert [one.status for one in sweep(2)] == [None, None]
    first, second = Path("workspace").glob("*/version_0")
    first.rename(first.with_name("kept"))
    second.rename("workspace/loose")
    told = json.loads(command("compare", "workspace", "--json").stdout)["runs"]
    assert {Path(run["run"]).name for run in told} == {"kept", "loose"}


def test_a_run_that_is_moved_while_it_trains_saves_nothing_into_its_successor(project):
    add_parts("""
        import shutil
        class Move:
            def after_step(self, trainer):
                if trainer.step == 15:
                    Path("workspace/points").rename("workspace/old")
                    shutil.copytree("other/points", "workspace/points")
    """)
    train("logger.log_dir=other", "seed=1")
    with pytest.raises(labrig.RunError, match="belongs to another run"):
        train("hooks=[Move]")
    assert sorted(contents(RUN).values()) == sorted(contents("other").values())
