"""What must work in a process that cannot import torch. import-linter holds the same for the imports."""

import re
import sys

from tests.inference.support import copy_stored_models
from tests.recognition.colours import without_torch
from tests.support import command


def test_help_and_prediction_from_onnx_files_need_no_torch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    copy_stored_models()
    done = without_torch(
        "predict --help",
        "export --help",
        "predict detector.onnx page.png --recognizer reader.onnx --format text,hocr,alto",
        "predict detector_int8.onnx page.png --image-short-side 160",
        "predict reader.onnx line.png",
        "predict general.onnx line.png",
    )
    assert re.findall(r"status (\d)", done.stdout) == ["0", "0", "0", "0", "0", "2"], done.stderr
    assert "--result-dir" in done.stdout and "--int8" in done.stdout
    assert "general.onnx needs the experiment" in done.stderr


def test_the_public_names_for_a_task_need_no_torch():
    script = "import sys; from labrig import Option, Task, TrainedModel; assert 'torch' not in sys.modules"
    command("-c", script, program=[sys.executable])
