"""`labrig export --merge`, whose folder transformers opens without peft."""

import json
from pathlib import Path

import pytest
import torch

import labrig
from tests.hub.test_fine_tuning import COUNTING, PROMPTED, tiny  # noqa: F401
from tests.hub.test_quantized import quantized
from tests.inference.support import labrig_
from tests.support import write

# ruff: noqa: F811
pytestmark = [pytest.mark.xdist_group("hub"), pytest.mark.usefixtures("shared_process")]

TOKENS = torch.arange(10)[None]
FAST = "train.steps=2", "train.scheduler.optimizer_args.lr=0.05", "train.scheduler.learning_rate=null"
BF16 = "pretrained.dtype=bfloat16"


def merged(result, *words):
    import transformers

    labrig_("export", result.folder, "--merge", "-o", "merged", *words)
    assert not list(Path("merged").rglob("adapter*"))
    assert "quantization_config" not in json.loads(Path("merged/config.json").read_text())
    return transformers.AutoModelForCausalLM.from_pretrained("merged")


@pytest.mark.parametrize(
    "overrides",
    [
        ["lora.use_dora=true"],
        ["lora.target_modules=[wte]"],  # The head shares this weight, and must keep the old one.
        ["lora.modules_to_save=[ln_f]"],
        quantized("load_in_4bit: true, bnb_4bit_use_double_quant: true"),
    ],
    ids=["DoRA", "tied embedding", "trained layer", "4 bits"],
)
def test_the_merged_model_computes_what_the_run_does(tiny, overrides):
    result = tiny(*FAST, *overrides).train()
    expected = result.module(TOKENS).logits
    with result.module.disable_adapter():
        assert (result.module(TOKENS).logits - expected).abs().max() > 0.02
    torch.testing.assert_close(merged(result)(TOKENS).logits, expected, atol=1e-4, rtol=0)


def test_an_adapters_bias_is_merged_into_a_layer_without_one(tiny):
    import transformers

    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=16, **sizes)).save_pretrained("gpt")
    biased = *FAST, "lora.lora_bias=true", "lora.fan_in_fan_out=false"
    with pytest.raises(labrig.InputError, match=r"lm_head\.bias, which no setting of LlamaForCausalLM"):
        merged(tiny(*biased, "lora.target_modules=[lm_head]").train())
    result = tiny(*biased, "lora.target_modules=[v_proj]").train()
    expected = result.module(TOKENS).logits
    model = merged(result)
    torch.testing.assert_close(model(TOKENS).logits, expected, atol=1e-5, rtol=0)
    assert model.model.layers[0].self_attn.v_proj.bias.abs().max() > 0.02 and not model.config.mlp_bias


def test_half_precision_is_kept_unless_it_would_round_the_training_away(tiny, capsys):
    assert merged(tiny(*FAST, BF16).train()).dtype == torch.bfloat16
    slow = tiny(*FAST, BF16, "train.scheduler.optimizer_args.lr=1e-5").train()
    assert merged(slow).dtype == torch.float32
    assert "--dtype bfloat16 halves the size" in capsys.readouterr().err
    assert merged(slow, "--dtype", "bfloat16").dtype == torch.bfloat16


def test_what_cannot_be_merged_is_refused_and_nothing_is_written(tiny):
    write("counting.py", COUNTING)
    labrig_("train", write("prompted.yaml", PROMPTED))
    for words, message in [
        (["--merge"], "a learnt prompt or prefix is no change of the weights"),
        (["--merge", "-o", "model.onnx"], "--merge writes a folder"),
        (["--dtype", "float16"], "--dtype goes with --merge"),
    ]:
        with pytest.raises(labrig.InputError, match=message):
            labrig_("export", "prompted.yaml", *words)
    assert not Path("exported").exists()
