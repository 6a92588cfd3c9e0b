"""Merging an adapter that adds a penalty to the model's loss."""

import pytest
import torch

import labrig
from tests.hub.test_fine_tuning import save_gpt
from tests.hub.test_merging import TOKENS, merged
from tests.support import write

pytestmark = [pytest.mark.xdist_group("hub"), pytest.mark.usefixtures("project", "shared_process")]

EXPERIMENT = f"""
structure:
  builder: {{model: {{class: {__name__}.adapted}}, call: keywords}}
train:
  data_loader: {{dataset: {{class: {__name__}.counting}}}}
  scheduler: {{optimizer: Adam, optimizer_args: {{lr: 0.05}}}}
  steps: 4
"""


def counting():
    return [{"input_ids": TOKENS[0], "labels": TOKENS[0]}]


def adapted():
    import peft
    import transformers

    base = transformers.AutoModelForCausalLM.from_pretrained("gpt")
    config = peft.AdaLoraConfig(task_type="CAUSAL_LM", total_step=4, tfinal=1, fan_in_fan_out=True)
    return peft.get_peft_model(base, config)


def test_merged_adalora_gives_the_runs_logits():
    save_gpt()
    write("run.yaml", EXPERIMENT)
    result = labrig.load("run.yaml").train()
    torch.testing.assert_close(merged(result)(TOKENS).logits, result.module(TOKENS).logits, atol=1e-4, rtol=0)
