"""A run.json or metrics.jsonl that was damaged or edited."""

import json
import shutil
from pathlib import Path

import pytest

import labrig
from tests.support import (
    AUTO,
    RUN,
    assert_same_run,
    checkpoint,
    command,
    log,
    resumed_at,
    rows,
    same,
    train,
    weights,
)

INFO, METRICS = RUN / "run.json", RUN / "metrics.jsonl"
FALLING = ["structure.measurer={class: Scripted, scores: [0.9, 0.5, 0.4, 0.3]}"]
OFTEN = ["logger.log_interval=2", "validation.interval=5", "train.steps=20"]


def edit_info(run=RUN, **values):
    file = run / "run.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | values))


INFO_DAMAGE = {
    "cut": lambda: INFO.write_bytes(INFO.read_bytes()[:50]),
    "gone": lambda: INFO.unlink(),
    "a list": lambda: INFO.write_text("[]"),
    "wrong types": lambda: edit_info(model_dir=3, status=[], step="x", resumed=None, seconds=[1], best={}),
    "wrong folder": lambda: edit_info(model_dir="model"),
    "another run's": lambda: edit_info(model_dir="../../points_other/version_0/ckpt"),
}


@pytest.mark.parametrize("damage", INFO_DAMAGE)
def test_a_resume_finds_its_checkpoints_whatever_run_json_says(stopped_at, damage):
    options = [*FALLING, *OFTEN, "train.model_saver.dir_path=ckpt"]
    other = train(*options, "tag=other").folder
    stopped_at(12, *options)
    best = (RUN / "ckpt/best").read_bytes()
    INFO_DAMAGE[damage]()
    assert labrig.load(RUN, ["evaluation.resume=best"]).evaluate().step == 5
    train(*options, AUTO, "train.model_saver.dir_path=moved")
    assert (resumed_at(RUN), rows(RUN), (RUN / "moved/best").read_bytes()) == ([12], rows(other), best)
    assert (other / "ckpt/final").exists()
    assert (RUN / "run.json.damaged").exists() == (damage in ("cut", "a list", "wrong types"))


def test_a_finished_run_keeps_its_final_checkpoint(project):
    final = train("train.steps=2").checkpoint
    before = final.read_bytes()
    INFO.write_text("")
    assert (train("train.steps=2", "seed=1", AUTO).status, final.read_bytes()) == ("finished", before)
    assert (train("train.steps=4", AUTO).step, resumed_at(RUN)) == (4, [2])


@pytest.mark.parametrize("left", ["best", "nothing"])
def test_a_run_that_may_have_finished_is_not_rewound(project, left):
    options = [*FALLING, *OFTEN, "train.model_saver.best_only=true"]
    train(*options)
    INFO.write_text("")
    if left == "nothing":
        shutil.rmtree(RUN / "model")
    before = METRICS.read_bytes()
    assert train(*options, AUTO, "seed=1").folder.name == "version_1"
    assert METRICS.read_bytes() == before


SAME_ROWS = {
    "windows": lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"),
    "compact": lambda text: text.replace(": ", ":").rstrip().encode(),
    "padded": lambda text: text.replace(": ", ":     ").encode(),
    "torn": lambda text: text.encode() + b'{"step": 17, "ep\0\0',
}


@pytest.mark.parametrize("form", SAME_ROWS)
def test_rows_that_were_saved_in_another_way_resume_to_those_of_a_straight_run(stopped_at, form):
    stopped_at(16, *OFTEN)
    for path in (RUN / "model").iterdir():
        if checkpoint(path)["progress"]["step"] > 10:
            path.unlink()
    METRICS.write_bytes(SAME_ROWS[form](METRICS.read_text()))
    assert_same_run(train(*OFTEN, AUTO).folder, train(*OFTEN).folder)
    assert resumed_at(RUN) == [10]


def test_files_in_another_encoding_than_utf_8_never_block_a_resume(stopped_at):
    stopped_at(11, *OFTEN)
    for name in ("metrics.jsonl", "run.json", "config.yaml"):
        (RUN / name).write_text((RUN / name).read_text(), encoding="utf-16")
    resumed, straight = train(*OFTEN, AUTO), train(*OFTEN)
    assert resumed_at(RUN) == [11] and same(weights(RUN), weights(straight.folder))
    assert resumed.history == [row for row in straight.history if row["step"] > 11]
    assert "metrics.jsonl was changed after the checkpoint" in log()


def test_a_byte_order_mark_in_run_json_and_config_yaml_is_no_damage(project):
    train("train.steps=2")
    for name in ("run.json", "config.yaml"):
        (RUN / name).write_text((RUN / name).read_text(), encoding="utf-8-sig")
    comparison = command("compare", "workspace", "--json")
    (run,) = json.loads(comparison.stdout)["runs"]
    assert (run["status"], comparison.stderr) == ("finished", "")


@pytest.mark.parametrize("resume", ["auto", RUN / "model/model_epoch_0_minibatch_10"], ids=["here", "branch"])
def test_a_removed_row_cuts_no_other_and_a_note_stays(project, resume):
    train(*OFTEN)
    first, _, *rest = METRICS.read_text().splitlines()
    edited = [first, "# a note", *rest]
    METRICS.write_text("\n".join(edited))
    if resume == "auto":
        edit_info(status="running")
        for name in ("final", "best", "model_epoch_0_minibatch_20"):
            (RUN / "model" / name).unlink()
    folder = train(*OFTEN, f"train.checkpoint.resume={resume}").folder
    assert (folder / "metrics.jsonl").read_text().splitlines() == edited
    assert resumed_at(folder) == [10] and "was changed after the checkpoint" in log(folder)


def test_a_row_of_the_checkpoints_own_step_that_came_after_it_is_not_doubled(project):
    options = [*FALLING, "validation.interval=5", "train.early_stopping.patience=1"]
    options.append("evaluation.data_loaders.test={dataset: ^points, batch_size: 80}")
    straight = [(row["step"], row["split"]) for row in train(*options).history]
    assert straight[-3:] == [(10, "dev"), (10, "train"), (10, "test")]
    before = METRICS.read_bytes()
    (RUN / "model/final").unlink()
    edit_info(status="running")
    train(*options, AUTO)
    assert (resumed_at(RUN), METRICS.read_bytes()) == ([10], before)
    assert "was changed" not in log()


def test_compare_and_report_show_what_is_sound_and_name_the_rest(project):
    accuracy = train("train.steps=2").scores["dev"]["accuracy"]
    lines = METRICS.read_text()
    damage = [
        ("metrics.jsonl", f"oops\n{lines}", "metrics.jsonl:1 is not a row"),
        ("metrics.jsonl", f'{lines}{{"step": "x", "split": "dev"}}\n', "metrics.jsonl:3 is not a row"),
        ("metrics.jsonl", f'{lines}{{"step": 1, "split": "dev", "a": [1]}}', "metrics.jsonl: `a` at step 1"),
        ("run.json", "{", "run.json is not valid JSON"),
        ("run.json", '{"best": {"value": "x"}, "seconds": 3}', "run.json has a wrong value for `best`"),
        ("config.yaml", "[1, 2]", "config.yaml is missing or damaged"),
        ("config.yaml", "a: [", "config.yaml is missing or damaged"),
    ]
    for number, (name, text, _) in enumerate(damage, 1):
        (shutil.copytree(RUN, RUN.with_name(f"version_{number}")) / name).write_text(text)
    done = command("compare", "workspace", "--json")
    assert [run["scores"]["dev/accuracy"] for run in json.loads(done.stdout)["runs"]] == [accuracy] * 8
    for number, (_, _, warning) in enumerate(damage, 1):
        assert f"warning: workspace/points/version_{number}/{warning}" in done.stderr
    pages = command("report", "workspace").stdout.split()
    assert len(pages) == 8 and all(f"{accuracy:.4f}" in Path(page).read_text() for page in pages)
