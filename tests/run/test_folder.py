import subprocess
import time
from pathlib import Path

from tests.support import AUTO, LABRIG, RUN, add_parts, command, saved, train


def test_modules_imported_beside_the_users_file_are_kept_with_it(project):
    Path("beside_parts.py").write_text("SIZE = 1")
    add_parts("import beside_parts")
    assert sorted(file.name for file in (train().folder / "code").iterdir()) == [
        "beside_parts.py",
        "parts.py",
    ]


def test_an_unwritable_save_root_is_told(project):
    Path("taken").write_text("")
    assert "cannot create" in command("train", "points.yaml", "--save-root", "taken", status=2).stderr


def test_a_second_process_cannot_write_to_a_run_and_a_file_asks_for_a_save(project):
    words = [
        "train",
        "points.yaml",
        "train.steps=99999",
        "train.model_saver={signal_path: save, save_interval: 1h}",
    ]
    words += ["hooks=[{class: Interrupt, pause: 0.02}]", "--no-validate"]
    with subprocess.Popen([LABRIG, *words], stderr=subprocess.DEVNULL) as first:
        try:
            while first.poll() is None and not (RUN / "metrics.jsonl").exists():
                time.sleep(0.05)
            assert f"in use by another process (pid {first.pid})" in command(*words, AUTO, status=2).stderr
            (RUN / "save").touch()
            while first.poll() is None and (RUN / "save").exists():
                time.sleep(0.05)
            assert len(saved(RUN)) == 1
        finally:
            first.kill()
