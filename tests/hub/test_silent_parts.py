"""Models that would finish their training with a part untrained, or with answers read from padding."""

import pytest
import torch

import labrig
from concern.errors import InputError
from tests.hub.test_fine_tuning import save_gpt

pytestmark = pytest.mark.xdist_group("hub")

TEXTS = [[5, 6, 7, 8], [9], [6, 7], [8, 9, 5]]


def train(model, loader, **sections):
    settings = {"data_loader": loader, "steps": 2, "scheduler": {"optimizer": "AdamW"}}
    builder = {"model": model, "call": "keywords"}
    return labrig.load(
        {"name": "run", "structure": {"builder": builder}, "train": settings, **sections}
    ).train()


def test_a_saved_adapter_is_trained_further_or_the_fix_is_named(project):
    import peft
    import transformers

    save_gpt()
    config = peft.LoraConfig(task_type="CAUSAL_LM", r=2, fan_in_fan_out=True, modules_to_save=["ln_f"])
    load = transformers.AutoModelForCausalLM.from_pretrained
    peft.get_peft_model(load("gpt"), config).save_pretrained("adapter")
    ids = torch.tensor(TEXTS[0])
    loader = {"dataset": [{"input_ids": ids, "labels": ids}] * 2}
    for model in (load("adapter"), peft.PeftModel.from_pretrained(load("gpt"), "adapter")):
        with pytest.raises(InputError, match="`is_trainable: true`"):
            train(model, loader)
    model = peft.PeftModel.from_pretrained(load("gpt"), "adapter", is_trainable=True)
    state = train(model, loader).module.state_dict()
    assert {bool(value.any()) for name, value in state.items() if "lora_B" in name} == {True}
    # A frozen adapter under a layer that the user trains is meant to be so.
    model = peft.PeftModel.from_pretrained(load("gpt"), "adapter")
    model.get_input_embeddings().requires_grad_(True)
    assert train(model, loader).status == "finished"


def test_a_decoder_never_classifies_a_text_by_its_padding(project):
    import transformers

    save_gpt()
    tokenizer = transformers.AutoTokenizer.from_pretrained("gpt", pad_token="0")
    pad = transformers.DataCollatorWithPadding(tokenizer)
    samples = [{"input_ids": ids, "labels": number % 2} for number, ids in enumerate(TEXTS)]
    single = {"dataset": samples, "collect_fn": pad}
    batched = single | {"batch_size": 4}
    validation = {"data_loaders": {"dev": batched}}

    def classifier(token):
        return transformers.AutoModelForSequenceClassification.from_pretrained("gpt", pad_token_id=token)

    for token, loader, sections in (
        (3, batched | {"collect_fn": lambda rows: pad(rows)}, {}),
        (3, single, {"validation": validation}),
        (None, batched, {}),
    ):
        with pytest.raises(InputError, match="give `pad_token_id: 0`"):
            train(classifier(token), loader, **sections)
    assert train(classifier(None), single).status == "finished"

    result = train(classifier(0), batched, validation=validation)
    alone = [result.module.eval()(**pad([sample])).loss.item() for sample in samples]
    assert result.scores["dev"]["loss"] == pytest.approx(sum(alone) / 4)
    tokenizer.padding_side = "left"  # The last token is then never padding.
    assert train(classifier(3), batched).status == "finished"
