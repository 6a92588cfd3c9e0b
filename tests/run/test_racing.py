"""Runs that create what they share at the same moment."""

from tests.distributed.support import side_by_side
from tests.support import write

RACER = """
    import sys, time
    from pathlib import Path

    import mlflow.store.tracking.sqlalchemy_store

    from concern.writers import MLflowWriter
    from experiment.run.folder import RunFolder
    from experiment.tuning.study import Study

    def meet(name):
        Path(f"{name}.{sys.argv[1]}").touch()
        deadline = time.monotonic() + 60
        while len(list(Path().glob(f"{name}.?"))) < 2 and time.monotonic() < deadline:
            time.sleep(0.005)

    meet("folder")
    run = RunFolder.create(Path("workspace/racing").absolute(), None)
    (run.path / "config.yaml").write_text("seed: 0")
    for name, url in (("journal", None), ("database", "sqlite:///optuna.db")):
        meet(name)
        Study(Path("workspace/search"), url).add_trial()
    meet("tracker")
    MLflowWriter("sqlite:///new/mlflow.db").open(run.path, 0)
    meet("end")
    for url in (None, "sqlite:///optuna.db"):
        assert len(Study(Path("workspace/search"), url).trials()) == 2
"""


def test_runs_that_race_for_a_folder_and_for_new_stores_all_start(project):
    script = str(write("racer.py", RACER))
    statuses, text = side_by_side([([script, name], {"MLFLOW_DISABLE_TELEMETRY": "true"}) for name in "ab"])
    assert statuses == [0, 0], text
    assert len({file.read_text() for file in project.glob("workspace/racing/*/mlflow_run_id")}) == 2
