"""The real MLflow client, with a SQLite store in a temporary folder."""

import json

import pytest

import labrig
from tests.support import AUTO, RUN, add_parts, log, resumed_at, rows, train, variant

pytestmark = pytest.mark.xdist_group("hub")

CRASH = """
    class Crash:
        def after_step(self, trainer):
            if trainer.step == 29 and not Path("crashed").exists():
                Path("crashed").touch()
                raise ValueError("boom")
"""


@pytest.fixture(scope="module")
def database(tmp_path_factory):
    """Making its tables takes seconds, so the tests share it, each with an experiment of its own."""
    return tmp_path_factory.mktemp("mlflow") / "mlflow.db"


@pytest.fixture
def store(project, database, monkeypatch):
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    import mlflow

    uri, name = f"sqlite:///{database}", project.parent.name
    client = mlflow.MlflowClient(uri)
    client.create_experiment(name, artifact_location=str(project / "artifacts"))
    writer = {"class": "MLflowWriter", "tracking_uri": uri, "experiment_name": name, "tags": {"team": "a"}}
    variant(f"name: points\nlogger: {{log_interval: 4, writers: [{json.dumps(writer)}]}}")
    return client


def runs_in(store, project):
    return store.search_runs([store.get_experiment_by_name(project.parent.name).experiment_id])


def assert_curves_are_the_rows(store, run):
    for split, name in [("train", "loss"), ("dev", "accuracy")]:
        points = store.get_metric_history(run.info.run_id, f"{split}/{name}")
        expected = [(row["step"], row[name]) for row in rows(RUN, split)]
        assert sorted((point.step, point.value) for point in points) == expected


def test_a_stopped_run_goes_on_in_the_same_mlflow_run(store, project, stopped_at):
    stopped_at(25, file="variant.yaml")
    (stopped,) = runs_in(store, project)
    assert stopped.info.status == "KILLED"
    train("hooks=[Interrupt]", "train.epochs=2", AUTO, file="variant.yaml")
    (run,) = runs_in(store, project)
    assert (run.info.run_id, run.info.status) == (stopped.info.run_id, "FINISHED")
    assert (run.info.run_name, run.data.tags["team"]) == ("points/version_0", "a")
    assert (run.data.params["train.epochs"], run.data.tags["from step 25/train.epochs"]) == ("3", "2")
    assert_curves_are_the_rows(store, run)


def test_steps_beyond_the_last_checkpoint_are_not_logged_twice(store, project):
    add_parts(CRASH)
    with pytest.raises(ValueError, match="boom"):
        train("hooks=[Crash]", file="variant.yaml")
    assert [run.info.status for run in runs_in(store, project)] == ["FAILED"]
    for file in (RUN / "model").iterdir():
        if not file.name.endswith("minibatch_10"):
            file.unlink()
    train("hooks=[Crash]", AUTO, file="variant.yaml")
    (run,) = runs_in(store, project)
    assert (resumed_at(RUN), run.info.status) == ([10], "FINISHED")
    assert_curves_are_the_rows(store, run)
    assert "MLflow keeps" not in log()


def test_a_deleted_run_is_replaced_and_a_new_version_has_its_own(store, project, stopped_at):
    stopped_at(5, "train.epochs=1", file="variant.yaml")
    store.delete_run(runs_in(store, project)[0].info.run_id)
    train("train.epochs=1", AUTO, file="variant.yaml")
    assert "was deleted or is in another store" in log()
    train("train.epochs=1", file="variant.yaml")
    assert {run.info.run_name for run in runs_in(store, project)} == {"points/version_0", "points/version_1"}


def test_pictures_and_names_that_mlflow_refuses_arrive(store, project):
    add_parts("""
        class Odd(Accuracy):
            def gather_measure(self, raws, logger):
                return {"map@50": 1.0, "map#50": 2.0, "none": float("nan")}

        class Square:
            def plot(self, model):
                return {"square": torch.ones(3, 4, 4)}
    """)
    train("structure={measurer: Odd, visualizer: Square}", "train.epochs=1", file="variant.yaml")
    (run,) = runs_in(store, project)
    assert (run.data.metrics["dev/map_50"], run.data.metrics["dev/map_50_"]) == (1, 2)
    saved = {file.name for file in (project / "artifacts").rglob("*.*")}
    assert saved == {"config.yaml", "square.png"}


def test_a_store_that_cannot_be_opened_is_told_plainly(store):
    with pytest.raises(labrig.InputError, match="MLflowWriter cannot open its store"):
        train("logger.writers.0.tracking_uri=nonsense:store", file="variant.yaml")


def test_a_resume_goes_on_after_its_experiment_was_deleted(store, project, stopped_at):
    stopped_at(25, file="variant.yaml")
    store.delete_experiment(store.get_experiment_by_name(project.parent.name).experiment_id)
    assert train("hooks=[Interrupt]", AUTO, file="variant.yaml").status == "finished"
    (run,) = store.search_runs([store.get_experiment_by_name(f"{project.parent.name} (2)").experiment_id])
    assert run.info.status == "FINISHED"


def test_mlflows_own_variables_choose_the_experiment_and_the_run(store, project, monkeypatch):
    experiment_id = store.get_experiment_by_name(project.parent.name).experiment_id
    assigned_id = store.create_run(experiment_id).info.run_id
    store.log_param(assigned_id, "entry", "main")
    monkeypatch.setenv("MLFLOW_TRACKING_URI", store.tracking_uri)
    monkeypatch.setenv("MLFLOW_EXPERIMENT_ID", experiment_id)
    monkeypatch.setenv("MLFLOW_RUN_ID", assigned_id)
    for steps in (2, 3):
        train("logger.writers=[MLflowWriter]", f"train.steps={steps}")
    runs = {run.data.params["train.steps"]: run.info.run_id for run in runs_in(store, project)}
    assert runs["2"] == assigned_id != runs["3"]
