"""Recognisers that are trained from a file."""

import json
import shutil
from pathlib import Path

import cv2
import pytest
import torch

import labrig
from concern.errors import InputError
from data.recognition.rendered import RenderedLines
from structure.recognition.network import ContextBlock
from tests.recognition.test_data import DEJAVU
from tests.support import checkpoint, command, log, straight_and_resumed, train, weights, write

pytestmark = pytest.mark.xdist_group("recognition")

WORDS = "א בא 0 Ж0 אב 0Ж"
EXPERIMENT = f"""
    define:
      - name: lines
        class: RenderedLines
        size: 400
        text: words.txt
        fonts: ['{DEJAVU}']
        made_up: 0
        height: 16
    structure:
      builder:
        model: {{class: CTCRecognizer, height: 16, channels: [8, 16, 16], width: 48, layers: 1}}
      representer: CTCRepresenter
      measurer: RecognitionMeasurer
      visualizer: RecognitionVisualizer
    train:
      data_loader: {{dataset: ^lines, batch_sampler: {{class: LengthBatches, batch_size: 8}}}}
      scheduler: {{optimizer: AdamW, optimizer_args: {{lr: 0.01}}, learning_rate: CosineLearningRate}}
      steps: 300
    validation:
      data_loaders:
        dev: {{dataset: {{base: lines, size: 40, seed: 1}}, batch_size: 20}}
      visualize: true
      max_pictures: 2
"""


def write_experiment():
    write("words.txt", "\n".join(WORDS.split()))
    return write("lines.yaml", EXPERIMENT)


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(tmp_path_factory.mktemp("lines"))
        result = train(file=write_experiment())
        return result, result.folder.absolute()


def alphabet_of(state):
    return "".join(map(chr, state["head.code_points"].tolist()))


def test_it_learns_to_read_any_script_and_shows_the_worst_lines(trained):
    result, run = trained
    assert result.history[-1]["cer"] < 0.1
    assert alphabet_of(weights(run)) == " 0Жאב"
    assert list(run.glob("visualize/**/worst_lines.png"))


def test_eval_needs_no_training_labels_and_counts_what_cannot_be_read(trained, project):
    shutil.copytree(trained[1], "run")
    line = RenderedLines(1, write("words.txt", "Ж0"), fonts=[DEJAVU], made_up=0, height=16)[0]
    cv2.imwrite("a.png", line["image"])
    write("list.txt", f"a.png\t{line['text']}\na.png\t{line['text']}éé\na.png\t{'0' * 30}\n")
    own = "evaluation.data_loaders.own={dataset: {class: ListedLines, annotations: list.txt, height: 16}}"
    done = command("eval", "run", own, "lines.text=gone.txt", "--json")
    scores = json.loads(done.stdout)["own"]
    assert (scores["unknown_characters"], scores["too_long"]) == (2, 1)
    assert scores["exact"] == pytest.approx(1 / 3)
    assert "'é' × 2" in done.stderr


def test_a_stopped_run_resumes_to_the_same_bits(project, stopped_at):
    write_experiment()
    text = """
        import: [lines.yaml]
        package: [./parts.py]
        define: [{name: lines, base: lines, processes: [WearLine]}]
        train: {steps: 8, ema: 0.9}
        validation: {visualize: false}
    """
    straight_and_resumed(stopped_at, write("short.yaml", text))


def test_characters_outside_a_given_alphabet_are_reported(project):
    write("alphabet.txt", "0\nЖ\nא\nz\n")
    settings = "structure.builder.model.alphabet=alphabet.txt", "train.steps=4"
    with pytest.raises(InputError, match=r"file lacks: 'ב'.*`skip_unknown: true`"):
        train(*settings, file=write_experiment())
    result = train(*settings, "structure.builder.model.skip_unknown=true", file="lines.yaml")
    assert alphabet_of(weights(result.folder)) == " 0zЖא"
    assert "outside the alphabet, so their lines teach nothing: 'ב'" in log(result.folder)
    assert 0 < result.history[0]["left_out"] < 1


def test_fine_tuning_on_other_characters_keeps_all_that_was_learnt(trained, project):
    write_experiment()
    write("words.txt", "a0\nЖ\n")
    start = trained[1] / "model/final"
    command(
        "train", "lines.yaml", "--weights", start, "train.steps=1", "train.scheduler.optimizer_args.lr=1e-9"
    )
    before, after = checkpoint(start)["model"], weights("workspace/lines/version_0")
    assert alphabet_of(after) == " 0aЖאב"
    torch.testing.assert_close(after["head.weight"][[0, 1, 2, 4, 5, 6]], before["head.weight"])


def test_a_resume_never_gives_a_learnt_class_to_another_character(project):
    first = train("train.steps=2", "train.ema=0.9", file=write_experiment())
    for steps, words in [(3, "0 Ж אב z"), (4, "0 Ж א z"), (5, "0 Ж")]:  # more characters, as many, and fewer
        write("words.txt", "\n".join(words.split()))
        result = train(
            f"train.steps={steps}", "train.ema=0.9", "train.checkpoint.resume=auto", file="lines.yaml"
        )
        assert result.step == steps and alphabet_of(weights(first.folder)) == " 0Жאב"
    assert "teach nothing: 'z'" in log(first.folder)


def test_the_recipe_reads_the_receipts(shared, project):
    pytest.importorskip("data.detection")
    for part in ("train", "test"):
        for kind in ("img", "box"):
            first = min((shared / "data/receipts" / part / kind).iterdir())
            Path("receipts", part, kind).mkdir(parents=True)
            shutil.copy(first, Path("receipts", part, kind))
    result = labrig.load(
        "receipts_reading", ["load_root=.", "train.steps=2", "validation.visualize=false"]
    ).train()
    assert result.history[-1]["too_long"] == 0 < result.history[-1]["cer"]


@pytest.mark.parametrize(("dilation", "length"), [(1, 5), (2, 1), (2, 7), (3, 12), (3, 31)])
def test_a_block_computes_the_same_in_training_and_in_evaluation(dilation, length):
    block, frames = ContextBlock(6, dilation, dropout=0), torch.randn(2, length, 6)
    inside = torch.arange(length) < torch.tensor([[length], [length // 2]])
    torch.testing.assert_close(block.train()(frames, inside), block.eval()(frames, inside))
