"""Recognisers of earlier releases, which learnt a bracket in right-to-left text as it is spoken."""

import json
from pathlib import Path

import cv2
import numpy as np
import pytest
import torch
from safetensors.torch import save_file

import labrig
from concern.imaging.direction import printed_order, swap_brackets
from experiment.inference.exported import ExportedFile
from experiment.migrations.exports import upgrade_facts
from structure.recognition.model import targets_of
from tests.inference.support import labrig_, records
from tests.support import add_parts, checkpoint, column, train, weights, write

pytestmark = pytest.mark.usefixtures("project")

EXPERIMENT = """
    package: [./parts.py]
    define: [{name: lines, class: ListedLines, annotations: list.txt, height: 16}]
    structure:
      builder:
        model: {class: Reciting, height: 16, channels: [2, 2, 2], width: 4, layers: 0}
      representer: CTCRepresenter
      measurer: RecognitionMeasurer
    train:
      data_loader: {dataset: ^lines}
      scheduler: {optimizer: SGD, optimizer_args: {lr: 0}}
      steps: 1
    validation: {data_loaders: {dev: {dataset: ^lines}}}
"""
RECITING = '''
    from structure.recognition.model import CTCRecognizer

    class Reciting(CTCRecognizer):
        """Gives what an earlier release learnt for its one line."""

        def read(self, image, frame_counts=None):
            classes = torch.tensor([1 + self.alphabet.index(character) for character in ")ב(א"])
            classes = classes.repeat_interleave(image.shape[3] // 16)
            scores = 50 * torch.eye(1 + len(self.alphabet))[classes]
            return (0 * super().read(image, frame_counts) + scores).log_softmax(-1)
'''


@pytest.mark.parametrize(
    ("text", "learnt"),
    [
        ("אב (גד) ה", "ה )דג( בא"),
        ("אב [12] (a)", ")a( ]12[ בא"),
        ("see (it) or א(ב)ג", "see (it) or ג)ב(א"),
        ("אבגדה a(b)c", "a(b)c הדגבא"),
        ("(a) <b>", "(a) <b>"),
    ],
)
def test_the_targets_of_an_earlier_recogniser_are_those_that_it_learnt(text, learnt):
    assert targets_of([text], mirrors_brackets=False) == [learnt]
    assert swap_brackets(learnt) == printed_order(text)


def test_it_is_read_scored_resumed_fine_tuned_and_exported_as_it_was_trained():
    add_parts(RECITING)
    cv2.imwrite("a.png", np.zeros((16, 64), np.uint8))
    write("list.txt", "a.png\tא(ב)\n")
    file = write("lines.yaml", EXPERIMENT)
    new = train(file=file)
    assert new.scores["dev"]["cer"] == 0.5 and column(new, "loss")[0] > 10
    torch.save(checkpoint(new.checkpoint) | {"layout": 3}, new.checkpoint)
    assert labrig.load(new.folder).evaluate().scores["dev"]["cer"] == 0
    labrig_("predict", new.folder, "a.png", "-o", "read.jsonl")
    labrig_("export", new.folder, "-o", "again.safetensors")
    assert records("read.jsonl")[0]["text"] == "א(ב)"
    assert ExportedFile(Path("again.safetensors")).facts["mirrors_brackets"] is False

    facts = {"format": 1, "alphabet": " ()אב", "height": 16}
    assert upgrade_facts(facts, {})["mirrors_brackets"] is False
    save_file(weights(new.folder), "old.safetensors", {"labrig_model": json.dumps(facts)})
    starts = [f"weights={name}" for name in ("old.safetensors", "again.safetensors", new.checkpoint)]
    for number, start in enumerate([*starts, f"resume={new.checkpoint}"]):
        result = train(f"name=run{number}", f"train.checkpoint.{start}", "train.steps=2", file=file)
        assert result.scores["dev"]["cer"] == 0 and column(result, "loss")[-1] < 0.01
        assert labrig.load(result.folder).evaluate().scores["dev"]["cer"] == 0
