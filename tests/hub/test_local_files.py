"""A run keeps its local tokenizer, notices other local files that change, and knows its parent's."""

import hashlib
import json
import shutil
from pathlib import Path

import pytest

import labrig
from experiment.config import ExperimentConfig
from experiment.tuning.changes import ChangeFinder
from labrig.cli import run
from tests.hub.test_fine_tuning import save_gpt
from tests.support import AUTO, write

pytestmark = [pytest.mark.xdist_group("hub"), pytest.mark.usefixtures("shared_process")]

RUN = Path("workspace/words/version_0")
WORDS = """
    define:
      - {name: cfg, class: transformers.GPT2Config, vocab_size: 16, n_embd: 8, n_layer: 1, n_head: 2,
         n_positions: 16}
      - {name: gpt, class: transformers.GPT2LMHeadModel, config: ^cfg}
      - {name: tokenizer, class: transformers.AutoTokenizer.from_pretrained,
         pretrained_model_name_or_path: gpt}
      - {name: text, class: TokenWindows, file: text.txt, tokenizer: ^tokenizer, length: 8, span: [0, 0.8]}
    structure: {builder: {model: ^gpt, call: keywords}}
    train:
      data_loader: {dataset: ^text, batch_size: 4}
      scheduler: {optimizer: AdamW, optimizer_args: {lr: 0.01}}
      steps: 3
    validation: {data_loaders: {dev: {dataset: {base: text, span: [0.8, 1]}, batch_size: 4}}}
"""
LORA = (
    "structure.builder.model={class: peft.get_peft_model, model: ^gpt, "
    "peft_config: {class: peft.LoraConfig, task_type: CAUSAL_LM, fan_in_fan_out: true}}"
)


@pytest.fixture
def train(project):
    save_gpt()
    write("text.txt", " ".join(str(number * number % 13) for number in range(200)))
    write("words.yaml", WORDS)
    return lambda *overrides: labrig.load("words.yaml", overrides).train()


@pytest.fixture
def said(capfd):
    def command(*words):
        capfd.readouterr()
        assert run(list(map(str, words)), None) == 0
        return "".join(capfd.readouterr())

    return command


def reverse_vocabulary():
    file = Path("gpt/tokenizer.json")
    content = json.loads(file.read_text())
    content["model"]["vocab"] = {word: 15 - number for word, number in content["model"]["vocab"].items()}
    file.write_text(json.dumps(content))


def test_a_run_is_scored_and_resumed_with_the_tokenizer_that_it_kept(train, said):
    scores, longer_scores = train().scores, train("name=longer", "train.steps=5").scores
    assert not list(RUN.rglob("*.safetensors"))
    reverse_vocabulary()
    assert labrig.load(RUN).evaluate().scores == labrig.load("words.yaml").evaluate().scores == scores
    assert labrig.load(RUN, code="current").evaluate().scores != scores
    output = said("eval", RUN)
    assert "gpt has changed since" in output
    assert "the run's copy is used" in output
    assert "is not what the run was scored on" not in output
    assert train(AUTO, "train.steps=5").scores == longer_scores
    shutil.rmtree(RUN / "tokenizers")
    with pytest.raises(labrig.InputError, match="the run's copy is lost"):
        labrig.load(RUN).evaluate()


def test_an_export_has_the_runs_tokenizer_and_names_its_checkpoint(train, said):
    train()
    shutil.rmtree("gpt")
    assert "model/final, of step 3" in said("export", RUN, "-o", "out")
    assert json.loads(Path("out/tokenizer.json").read_text())["model"]["vocab"]["3"] == 3
    assert json.loads(Path("out/labrig_model.json").read_text())["exported_from"] == {
        "run": "words/version_0",
        "checkpoint": "final",
        "step": 3,
        "sha256": hashlib.sha256((RUN / "model/final").read_bytes()).hexdigest(),
    }


def test_no_folder_is_exported_if_the_tokenizer_cannot_be_loaded(train, said):
    train("tokenizer.pretrained_model_name_or_path=./gpt")
    shutil.rmtree("gpt")
    with pytest.raises(labrig.InputError, match="needs the experiment's tokenizer"):
        said("export", RUN, "-o", "out", "--code", "current")
    assert not Path("out").exists()


def test_a_changed_model_folder_is_named_by_eval_compare_and_a_resume(train, said):
    model = (
        "structure.builder.model={class: transformers.AutoModelForCausalLM.from_pretrained, "
        "pretrained_model_name_or_path: gpt}"
    )
    train(model)
    assert "has changed" not in said("eval", RUN)
    save_gpt(seed=1)
    assert "gpt has changed since" in said("eval", RUN)
    assert ChangeFinder().changes_since(RUN, lambda: ExperimentConfig(RUN, code_choice="current")) == ["gpt"]
    train(model)
    assert "The contents differ for gpt." in said("compare", "workspace/words")
    assert "gpt has changed" in said("train", RUN, "--resume", "auto", "train.steps=4")


def test_a_child_is_told_how_it_differs_from_its_parent(train, said):
    train()
    child = "train", "words.yaml", "--name", "child", "--weights", RUN, LORA
    assert "another model or tokenizer" not in said(*child)
    reverse_vocabulary()
    output = said(*child, "cfg.n_head=4", "cfg.n_positions=32")
    assert "GPT2Config.n_head: 2 → 4" in output
    assert "the files of gpt are not those of the parent's gpt" in output
    assert "1 of another shape: base_model.model.transformer.wpe.weight ((16, 8) there, (32, 8)" in output
    assert "never change base_model.model.transformer.wpe.weight" in output
    assert "not in the model" not in output
