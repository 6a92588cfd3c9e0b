"""The whole life of a model: train, stop, resume, score, export, and open in its own library.

A cell is a family of transformers with a way to train it. Only SLICE runs by default. For all cells:

    ALL_CELLS=1 pytest tests/hub/test_life.py
"""

import contextlib
import io
import json
import os
import re
from pathlib import Path

import pytest
import torch
from torch.utils.data import DataLoader, default_collate

import labrig
from concern.seeding import CPU
from experiment.config import ExperimentConfig
from tests.hub.families import CLASSES, FAMILIES, save_family
from tests.inference.support import labrig_
from tests.support import AUTO, ROOT, add_parts, assert_same_run, column, resumed_at, write

pytestmark = [pytest.mark.xdist_group("hub"), pytest.mark.usefixtures("shared_process")]

CELLS = [
    (name, way)
    for name, family in FAMILIES.items()
    for way in ("full", "lora", "4-bit")
    if way != "4-bit" or family.is_quantizable
]
# Each family once, with the ways in turn.
SLICE = [(name, ("lora", "4-bit", "full")[index % 3]) for index, name in enumerate(FAMILIES)]
STEPS, RATE = 4, 0.002
SAMPLES = """
    class Samples(list):
        def __init__(self, classes=None):
            super().__init__(torch.load("samples.pt"))
            self.classes = classes
"""


def write_experiment(family, way):
    model = {
        "class": f"transformers.AutoModelFor{family.head}.from_pretrained",
        "pretrained_model_name_or_path": "base",
    }
    if way == "4-bit":
        quantization = {"class": "transformers.BitsAndBytesConfig", "load_in_4bit": True}
        model |= {"device_map": "cpu", "quantization_config": quantization | {"bnb_4bit_quant_type": "nf4"}}
        if family.task_type in ("SEQ_CLS", "TOKEN_CLS", "QUESTION_ANS") or family.has_classes:
            model["quantization_config"]["llm_int8_skip_modules"] = [
                "classifier",
                "qa_outputs",
            ]  # Heads train.
    if way != "full":
        lora = {"class": "peft.LoraConfig", "task_type": family.task_type, "target_modules": family.targets}
        model = {"class": "peft.get_peft_model", "model": model, "peft_config": lora | family.lora}
    dataset = {"class": "Samples", "classes": CLASSES if family.has_classes else None}
    experiment = {
        "package": ["./parts.py"],
        "structure": {"builder": {"model": model, "call": "keywords"}},
        "train": {
            "data_loader": {"dataset": dataset, "batch_size": 2, "shuffle": False},
            "scheduler": {"optimizer": "AdamW", "optimizer_args": {"lr": RATE, "weight_decay": 0}},
            "model_saver": {"trainable_only": way != "full"},
            **{"accumulate": 2, "clip_norm": 1, "steps": STEPS},
        },
        "validation": {"data_loaders": {"dev": {"dataset": dataset, "batch_size": 5}}, "interval": 2},
        "logger": {"log_interval": 1, "writers": []},
    }
    return write("cell.json", json.dumps(experiment))


def losses_of_their_trainer(model, samples, batch_size):
    """Train on four samples a step, in batches of `batch_size`."""
    import transformers

    arguments = transformers.TrainingArguments(
        output_dir="theirs",
        per_device_train_batch_size=batch_size,
        gradient_accumulation_steps=4 // batch_size,
        max_steps=STEPS,
        learning_rate=RATE,
        lr_scheduler_type="constant",
        logging_steps=1,
        save_strategy="no",
        report_to=[],
        disable_tqdm=True,
        use_cpu=True,
    )
    trainer = transformers.Trainer(model, arguments, train_dataset=samples)
    trainer.model_accepts_loss_kwargs = False  # It would sum the accumulated losses of a vision model.
    trainer.get_train_dataloader = lambda: trainer.accelerator.prepare(DataLoader(samples, batch_size))
    with contextlib.redirect_stdout(io.StringIO()):
        trainer.train()
    return [row["loss"] for row in trainer.state.log_history if "loss" in row]


def open_export(family, way):
    import peft
    import transformers

    if way == "full":
        return getattr(transformers, f"AutoModelFor{family.head}").from_pretrained("out")
    return getattr(
        peft, f"AutoPeftModelFor{family.head}" if family.task_type else "AutoPeftModel"
    ).from_pretrained("out")


@pytest.mark.parametrize(("name", "way"), CELLS if os.environ.get("ALL_CELLS") else SLICE)
def test_a_models_whole_life(project, stopped_at, name, way):
    import transformers

    family = FAMILIES[name]
    save_family(name)
    add_parts(SAMPLES)
    file, samples = write_experiment(family, way), torch.load("samples.pt")

    straight = labrig.load(file, {"name": "straight"}).train()
    # The Trainer gets each step's samples as one batch, since it weights accumulated batches by their labels
    # only for some models. Batch norm sees the batches as they are cut, so then they must be the same.
    untrained = ExperimentConfig(file).build_model_alone(CPU).module
    has_batch_norm = any(isinstance(module, torch.nn.BatchNorm2d) for module in untrained.modules())
    theirs = losses_of_their_trainer(untrained, samples, 2 if has_batch_norm else 4)
    assert column(straight, "loss") == pytest.approx(theirs, rel=1e-4)

    stopped_at(3, file=file)
    resumed = labrig.load(file, AUTO).train()
    assert resumed_at(resumed.folder) == [3]
    assert_same_run(straight.folder, resumed.folder)
    scores = labrig.load(resumed.folder).evaluate().scores
    assert scores == straight.scores

    labrig_("export", resumed.folder, "-o", "out")
    opened = open_export(family, way).eval()
    for module in opened.modules():
        module.support_avx512bf16_for_cpu = False  # That kernel of bitsandbytes rounds more than training's.
    with torch.no_grad():
        assert opened(**default_collate(samples)).loss.item() == pytest.approx(
            scores["dev"]["loss"], rel=1e-5
        )
    if family.has_classes:
        assert list(opened.config.id2label.values()) == CLASSES
    if family.preprocessor:
        assert family.preprocessor in Path("out/preprocessor_config.json").read_text()
    else:
        assert transformers.AutoTokenizer.from_pretrained("out")("w7 w9")["input_ids"] == [7, 9]


def test_the_manual_lists_the_cells():
    page = (ROOT / "docs/folders.md").read_text(encoding="utf-8")
    rows = re.findall(r"^\| `(\w+)` \|[^|]+\| (\w+) \| (\w+) \| ([\w ]+) \|$", page, re.MULTILINE)
    ways = ("full", "lora", "4-bit")
    listed = [
        (name, way) for name, *marks in rows for way, mark in zip(ways, marks, strict=True) if mark == "yes"
    ]
    assert listed == CELLS and set(SLICE) <= set(CELLS)
