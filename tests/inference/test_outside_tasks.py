"""A task that a user adds: from an installed package, or from a file of their own."""

import json
import re
import sys
from pathlib import Path

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import save_file

import labrig
from experiment.inference.exported import ExportedFile
from labrig.arguments import parse
from tests.inference.support import labrig_, records
from tests.support import RUN, add_parts, checkpoint, command, only_mistake, train, write

SHORT = "train.epochs=1", "points.size=16"
TASK = """
    import labrig


    class Sides(labrig.Task):
        title = "models of the plane"
        input_name = "points"
        options = {
            "predict": [labrig.Option("--times", type=float, default=1.0, help="scale each point")],
            "export": [labrig.Option("--unit", default="m")],
        }

        def __init__(self, names: tuple[str, str] = ("below", "above")):
            self.names = names

        def predict(self, trained, inputs, flags):
            import torch

            for text in inputs:
                try:
                    point = flags.times * torch.tensor([float(word) for word in text.split(",")])
                except ValueError:
                    yield labrig.InputError(f"`{text}` is no point")
                    continue
                (logits,) = trained.run([{"x": point}])
                yield {"side": self.names[logits.argmax()], "logits": logits}

        def export_metadata(self, trained, flags):
            return {"sides": self.names, "unit": flags.unit, "width": trained.module.first.out_features}
"""
# In one process, since each would spend seconds on importing torch.
EACH_LINE = """
    import sys

    import labrig.cli

    for line in sys.argv[1:]:
        sys.argv = ["labrig", *line.split()]
        try:
            labrig.cli.main()
        except SystemExit as end:
            print("status", end.code, "torch" in sys.modules, "plane" in sys.modules)
"""


def install(site, module, code, entry_point):
    """Lay out a distribution as pip does, and return the folder to put on the path."""
    write(site / f"{module}.py", code)
    write(site / f"{module}-1.0.dist-info/METADATA", f"Metadata-Version: 2.1\nName: {module}\nVersion: 1.0\n")
    write(site / f"{module}-1.0.dist-info/entry_points.txt", f"[labrig.tasks]\n{entry_point}\n")
    return site


def facts_of(file):
    with safe_open(file, "pt") as opened:
        return json.loads(opened.metadata()["labrig_model"])


def test_an_installed_package_adds_a_task_with_flags_that_predicts_and_exports(project, tmp_path):
    site = install(tmp_path / "site", "plane", TASK, "sides = plane:Sides")
    add_parts("""
        class Sided(Net):
            labrig_task = "sides"

        class Inheriting(Sided):
            pass
    """)
    model = train(*SHORT, "structure.builder.model={class: Inheriting, width: 4}").model
    done = command(
        write("each_line.py", EACH_LINE),
        "predict gone.onnx",
        "predict --help",
        f"predict {RUN} 1,2 what 3,-4 --times 2 -o doubled.jsonl",
        f"export {RUN} --unit cm -o model.onnx",
        f"predict {RUN} 2,4 --resume model.onnx -o plain.jsonl",
        f"predict {RUN} 1,2 --json",
        f"predict {RUN} --data dev --times 2",
        f"predict {RUN} 1,2 --tmes 2",
        program=[sys.executable],
        env={"PYTHONPATH": str(site)},
    )
    statuses = re.findall(r"status (\d) (\w+) (\w+)", done.stdout)
    assert [status for status, _, _ in statuses] == list("20200222"), done.stderr
    assert statuses[:2] == [("2", "False", "False"), ("0", "False", "True")]
    assert re.search(r"for models of the plane:\s+--times TIMES\s+scale each point", done.stdout)
    expected = model({"x": torch.tensor([[2.0, 4], [6, -8]])}, training=False)
    results = records("doubled.jsonl")
    torch.testing.assert_close(torch.tensor([result["logits"] for result in results]), expected)
    assert [result["side"] for result in results] == [("below", "above")[row.argmax()] for row in expected]
    assert records("plain.jsonl")[0]["logits"] == pytest.approx(results[0]["logits"], abs=1e-5)
    for message in (
        "1 of 3 points could not be read:\n  `what` is no point",
        "--json is only for text detectors",
        "--times is only for models of the plane without --data",
        "did you mean --times?",
    ):
        assert message in done.stderr
    facts = ExportedFile(Path("model.onnx")).facts
    assert [facts[key] for key in ("task", "sides", "unit", "width")] == [
        "sides",
        ["below", "above"],
        "cm",
        4,
    ]


def test_the_key_task_names_a_class_of_the_users_with_its_settings(project):
    add_parts(TASK)
    model = train(*SHORT, "task={class: Sides, names: [west, east]}").model
    labrig_("predict", RUN / "model/final", "3,4", "-o", "sides.jsonl")
    best = model({"x": torch.tensor([[3.0, 4]])}, training=False).argmax()
    assert records("sides.jsonl")[0]["side"] == ("west", "east")[best]
    labrig_("export", RUN, "-o", "model.safetensors")
    assert {"task": "Sides", "unit": "m"}.items() <= facts_of("model.safetensors").items()


def test_a_tasks_flag_may_be_declared_with_an_underscore(tmp_path, monkeypatch):
    code = "from labrig import *\nclass Top(Task): options = {'predict': [Option('--top_k', type=int)]}"
    monkeypatch.syspath_prepend(install(tmp_path / "site", "top_task", code, "top = top_task:Top"))
    for flag in ("--top_k", "--top-k"):
        assert parse("predict", "labrig predict", ["model.onnx", flag, "3"]).top_k == 3


def test_the_check_knows_the_tasks(project):
    assert "did you mean `classification`?" in only_mistake("points.yaml", "task=clasification")
    assert "Net" in only_mistake("points.yaml", "task={class: Net, width: 4}")
    assert labrig.load("points.yaml", ["task=language"]).config["task"] == "language"


def test_a_tasks_name_is_no_class_where_a_task_does_not_fit(project):
    write("named.yaml", "import: [points.yaml]\ndefine: [{name: language, class: torch.nn.ReLU}]")
    assert "write `^language`" in only_mistake("named.yaml", "structure.builder.model=language")


def test_a_tasks_name_takes_arguments_under_class_and_is_listed(project, tmp_path, monkeypatch, capsys):
    site = install(tmp_path / "site", "named_sides", TASK, "sides = named_sides:Sides\nodd = gone:Odd")
    monkeypatch.syspath_prepend(site)
    train(*SHORT, "train.scheduler.optimizer=Adam")
    assert "named_sides" not in sys.modules
    for words in (["task={class: sides, names: [west, east]}"], ["task=sides", "task.names=[west, east]"]):
        labrig_("export", RUN, *words, "-o", "model.safetensors")
        assert {"task": "sides", "sides": ["west", "east"]}.items() <= facts_of("model.safetensors").items()
    assert "did you mean `sides`?" in only_mistake("points.yaml", "task={class: sidse}")
    assert "did you mean `names`?" in only_mistake("points.yaml", "task={class: sides, nmes: [a, b]}")
    capsys.readouterr()
    labrig_("list", "task")
    printed = capsys.readouterr()
    assert re.search(r"TextGeneration \(task\).*\nsides \(task\).* names: ", printed.out, re.DOTALL)
    assert "cannot import the installed task `odd`" in printed.err


@pytest.mark.parametrize(
    "task",
    ["marking", "marker.Marking", "marker:Marking", {"class": "marker.Marking"}, {"class": "marking"}],
)
def test_a_file_of_weights_cannot_have_its_task_imported(project, tmp_path, monkeypatch, task):
    code = "open('imported', 'w')\nfrom labrig import Task as Marking"
    monkeypatch.syspath_prepend(install(tmp_path / "site", "marker", code, "marking = marker:Marking"))
    state = checkpoint(train(*SHORT).checkpoint)
    torch.save(state | {"config": f"{state['config']}task: {json.dumps(task)}\n"}, "alone")
    save_file(state["model"], "model.safetensors", {"labrig_model": json.dumps({"format": 2, "task": task})})
    for file in ("alone", "model.safetensors"):
        with pytest.raises(labrig.InputError, match=r"needs the experiment|is damaged"):
            labrig_("predict", file, "1,2")
    assert not Path("imported").exists()


@pytest.mark.parametrize(
    ("code", "complaint"),
    [
        ("import gone", "cannot import the installed task `odd`"),
        ("raise OSError('no driver')", "cannot import the installed task `odd` .*: no driver"),
        ("class Odd: pass", "no subclass of labrig.Task"),
        (
            "from labrig import *\nclass Odd(Task): options = {'predict': [Option('--device')]}",
            "another name",
        ),
        (
            "from labrig import *\nclass Odd(Task): options = {'predict': [Option('--length')]}",
            "another name",
        ),
        ("from labrig import *\nclass Odd(Task): pass", "has no `predict`"),
        ("from labrig import *\nclass Odd(Task): predict = lambda *_: [3]", "must yield dicts"),
    ],
)
def test_a_faulty_installed_task_is_named_and_harms_no_other_model(
    project, tmp_path, monkeypatch, code, complaint
):
    monkeypatch.delitem(sys.modules, "odd_task", raising=False)
    monkeypatch.syspath_prepend(install(tmp_path / "site", "odd_task", code, "odd = odd_task:Odd"))
    train(*SHORT)
    with pytest.raises(labrig.InputError, match=complaint):
        labrig_("predict", RUN, "1,2", "task=odd")
    with pytest.raises(labrig.InputError, match=r"did you mean --data\?"):
        labrig_("predict", RUN, "--dta", "dev")
