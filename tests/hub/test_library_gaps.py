"""What transformers' and peft's classes ignore, or take without declaring it."""

from pathlib import Path

import pytest

import labrig
from experiment.config import ExperimentConfig
from tests.hub.test_fine_tuning import tiny  # noqa: F401 - `tiny` is a fixture.
from tests.support import only_mistake

# ruff: noqa: F811

pytestmark = pytest.mark.xdist_group("hub")


def checked(*overrides):
    return ExperimentConfig("tiny.yaml", overrides)


def test_the_check_takes_what_peft_takes_and_still_finds_mistakes(tiny):
    plan = checked("lora.init_lora_weights=pissa_niter_4", "lora.lora_alpha=0.5").yaml()
    assert "pissa_niter_4" in plan and "lora_alpha: 0.5" in plan
    checked("structure.builder.model.model={class: Net, width: 4}")
    assert "did you mean `gaussian`" in only_mistake("tiny.yaml", "lora.init_lora_weights=gausian")
    for mistake in ("lora.init_lora_weights=pissa_niter_x", "lora.r=2.5", "lora.lora_alpha=big"):
        assert "expected" in only_mistake("tiny.yaml", mistake)
    assert "Points is a dataset" in only_mistake("tiny.yaml", "structure.builder.model.model=$Points")


def test_a_key_that_from_pretrained_ignores_is_reported(tiny, caplog):
    with pytest.raises(labrig.InputError, match=r"(?s)no use of `padding_sid`.*did you mean `padding_side`"):
        tiny("tokenizer.padding_sid=left").train()
    assert not Path("workspace/tiny/version_0").exists()
    config = "{class: transformers.AutoConfig.from_pretrained, pretrained_model_name_or_path: gpt, n_layr: 1}"
    with pytest.raises(labrig.InputError, match="did you mean `n_layer`"):
        checked(f"pretrained.config={config}").build()
    used = ["padding_side=left", "use_fast=true", "pad_token='0'", "local_files_only=true", "revision=main"]
    checked(
        *(f"tokenizer.{key}" for key in used), "pretrained.attn_pdrop=0", "pretrained.dtype=float32"
    ).build()
    checked("tokenizer.padding_sid=left", "unchecked=[padding_sid]").build()
    assert "no use" not in caplog.text
    checked("tokenizer.zzqq=1").build()
    assert "no use of `zzqq`" in caplog.text
