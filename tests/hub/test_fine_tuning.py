"""transformers' and peft's own classes, on models small enough to make here."""

import shutil
from pathlib import Path

import pytest
import torch

import labrig
from labrig.cli import run
from tests.support import AUTO, assert_same_run, checkpoint, column, only_mistake, write

# They take seconds to import.
pytestmark = [pytest.mark.xdist_group("hub"), pytest.mark.usefixtures("shared_process")]

RUN = Path("workspace/tiny/version_0")
TINY = """
    import: [finetune]
    package: [./parts.py]
    define:
      - {name: pretrained, base: pretrained, pretrained_model_name_or_path: gpt}
      - {name: text, base: text, file: text.txt, length: 12}
    train: {data_loader: {dataset: {span: [0, 0.9]}}, steps: 8, model_saver: {save_interval: 2}}
    validation: {data_loaders: {dev: {dataset: {span: [0.9, 1]}}}}
    logger: {log_interval: 1}
"""
COUNTING = """
    import os, torch, transformers

    class Counting(torch.utils.data.StackDataset):
        def __init__(self):
            super().__init__(input_ids=torch.arange(4)[None], labels=torch.arange(4)[None])
            if os.path.isdir("own"):
                self.words = transformers.AutoTokenizer.from_pretrained("own")
"""
PROMPTED = """
    package: [./counting.py]
    structure:
      builder:
        call: keywords
        model:
          class: peft.get_peft_model
          model: {class: transformers.GPT2LMHeadModel.from_pretrained, pretrained_model_name_or_path: gpt}
          peft_config: {class: peft.PromptTuningConfig, task_type: CAUSAL_LM, num_virtual_tokens: 8}
    train: {data_loader: {dataset: Counting}, scheduler: {optimizer: SGD}, steps: 1}
"""


def save_gpt(seed=0, **settings):
    import tokenizers
    import transformers

    torch.manual_seed(seed)
    config = transformers.GPT2Config(
        vocab_size=16, n_embd=32, n_layer=2, n_head=2, n_positions=16, **settings
    )
    transformers.GPT2LMHeadModel(config).save_pretrained("gpt")
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({str(one): one for one in range(16)}, "0"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    transformers.PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained("gpt")


def export(model):
    """In this process, which has imported transformers already."""
    assert run(["export", str(model), "-o", "adapter"], None) == 0


@pytest.fixture
def tiny(project):
    save_gpt()
    write("text.txt", " ".join(str(number * number % 13) for number in range(400)))
    write("tiny.yaml", TINY)
    return lambda *overrides: labrig.load("tiny.yaml", overrides)


def test_the_recipe_resumes_exactly_from_checkpoints_without_the_frozen_weights(tiny, stopped_at):
    straight = tiny("train.ema=0.5").train()
    stopped_at(3, "train.ema=0.5", file="tiny.yaml")
    assert_same_run(straight.folder, tiny("train.ema=0.5", AUTO).train().folder)
    assert all("lora_" in name for name in checkpoint(straight.checkpoint)["model"])
    assert tiny().evaluate().scores == straight.scores
    save_gpt(seed=1)
    with pytest.raises(labrig.InputError, match=r"frozen weights that it left out differ .*c_attn"):
        tiny().evaluate()


def test_the_trained_module_comes_back_from_the_result_the_run_and_the_exported_adapter(tiny):
    import peft
    import transformers

    result, tokens = tiny().train(), torch.arange(10)[None]
    expected = result.module(tokens).logits
    base = transformers.AutoModelForCausalLM.from_pretrained("gpt")
    assert not torch.equal(base(tokens).logits, expected)
    for path in (RUN, RUN / "model/final"):
        assert torch.equal(labrig.load_model(path)(tokens).logits, expected)
    shutil.copy(result.checkpoint, "alone")
    with pytest.raises(labrig.InputError, match="name its experiment file too"):
        labrig.load_model("alone")
    assert torch.equal(labrig.load_model("alone", "tiny.yaml")(tokens).logits, expected)
    export(result.checkpoint)
    assert torch.equal(peft.PeftModel.from_pretrained(base, "adapter")(tokens).logits, expected)
    assert not list(Path("adapter").glob("base-*"))


def test_a_causal_model_goes_on_from_a_prompt_as_its_own_generate_does(tiny, capsys):
    module = tiny("train.steps=1").train().module
    expected = module.generate(input_ids=torch.tensor([[1, 4, 9]]), max_new_tokens=5, do_sample=False)[0]
    capsys.readouterr()
    assert run(["predict", str(RUN), "1 4 9", "--length", "5", "--temperature", "0"], None) == 0
    assert capsys.readouterr().out.split() == list(map(str, expected.tolist()))


@pytest.mark.parametrize("keeps_tokenizer", [True, False])
def test_a_learnt_prompt_goes_on_with_the_tokenizer_of_the_dataset_or_the_base(tiny, capsys, keeps_tokenizer):
    import tokenizers
    import transformers

    words = transformers.AutoTokenizer.from_pretrained("gpt").backend_tokenizer
    words.post_processor = tokenizers.processors.TemplateProcessing("$A end", special_tokens=[("end", 15)])
    ending = transformers.PreTrainedTokenizerFast(tokenizer_object=words, eos_token="15")
    ending.save_pretrained("own" if keeps_tokenizer else "gpt")
    if keeps_tokenizer:
        for file in Path("gpt").glob("tokenizer*"):
            file.unlink()
    write("counting.py", COUNTING)
    write("prompted.yaml", PROMPTED)
    module = labrig.load("prompted.yaml").train().module
    tokens = torch.tensor([[1, 4, 9]])
    # Of the 16 positions, the learnt prompt takes 8.
    expected = module.generate(input_ids=tokens, attention_mask=torch.ones_like(tokens), max_new_tokens=5)[0]
    capsys.readouterr()
    assert run(["predict", "prompted.yaml", "1 4 9", "--temperature", "0"], None) == 0
    assert capsys.readouterr().out.strip() == ending.decode(expected, skip_special_tokens=True)


def test_losses_over_padded_sequences_are_those_of_transformers_trainer(project):
    import transformers

    from benchmarks.finetune import losses_of_their_trainer

    save_gpt(resid_pdrop=0, embd_pdrop=0, attn_pdrop=0)
    tokens = torch.randint(16, (24, 12))
    labels = tokens.masked_fill(torch.arange(12) >= torch.randint(2, 13, (24, 1)), -100)
    labels[:, 0] = -100  # it is no target, but their Trainer would count it for this model
    samples = [{"input_ids": one, "labels": other} for one, other in zip(tokens, labels, strict=True)]
    model = {
        "class": transformers.AutoModelForCausalLM.from_pretrained,
        "pretrained_model_name_or_path": "gpt",
    }
    result = labrig.load(
        {
            "structure": {"builder": {"model": model, "call": "keywords"}},
            "train": {
                "data_loader": {"dataset": samples, "batch_size": 2, "shuffle": False},
                "scheduler": {"optimizer": "AdamW", "optimizer_args": {"lr": 0.002, "weight_decay": 0}},
                **{"accumulate": 2, "clip_norm": 1, "steps": 6},
            },
            "logger": {"log_interval": 1},
        }
    ).train()
    theirs = losses_of_their_trainer(transformers.AutoModelForCausalLM.from_pretrained("gpt"), samples, 6)
    assert column(result, "loss") == pytest.approx(theirs, abs=1e-5)


def test_a_causal_models_validation_loss_does_not_count_the_first_label(project):
    import transformers

    save_gpt()
    net, tokens = transformers.AutoModelForCausalLM.from_pretrained("gpt"), torch.randint(16, (2, 12))
    labels = tokens.masked_fill(torch.arange(12) >= torch.tensor([[2], [12]]), -100)
    loader = {"dataset": [{"ids": one, "wanted": other} for one, other in zip(tokens, labels, strict=True)]}
    builder = {"model": net, "call": "keywords", "inputs": {"input_ids": "ids", "labels": "wanted"}}
    train = {"data_loader": loader, "scheduler": {"optimizer": "SGD"}, "steps": 1}
    experiment = {
        "structure": {"builder": builder},
        "train": train,
        "validation": {"data_loaders": {"dev": loader}},
    }
    result = labrig.load(experiment).train()
    assert result.scores["dev"]["loss"] == pytest.approx(net(tokens, labels=labels).loss.item())


def test_recomputed_blocks_change_no_bit(tiny):
    assert_same_run(tiny().train().folder, tiny("train.activation_checkpointing=[GPT2Block]").train().folder)


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("structure.builder.call=null", "add `call: keywords`"),
        ("lora.rank=4", "unknown key `rank` for LoraConfig"),
        ("pretrained.class=transformers.GPT2Model.from_pretrained", "needs `pretrained_model_name_or_path`"),
        (
            "pretrained.class=transformers.AutoModel.from_pretraned",
            "mean `transformers.AutoModel.from_pretrained`",
        ),
    ],
)
def test_hub_classes_are_checked_like_any_other(tiny, override, message):
    assert message in only_mistake("tiny.yaml", "tokenizer.pretrained_model_name_or_path=gpt", override)
