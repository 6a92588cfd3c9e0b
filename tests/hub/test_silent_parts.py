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


class Attending(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.attention = torch.nn.MultiheadAttention(4, 2)
        self.head, self.unreached = torch.nn.Linear(4, 1), torch.nn.Linear(4, 1)

    def forward(self, x):
        logits = self.head(self.attention(x, x, x)[0])
        return {"loss": logits.square().mean(), "logits": logits}


def test_an_adapter_that_the_model_bypasses_is_named(project):
    import peft

    def adapted(*layers):
        return peft.get_peft_model(Attending(), peft.LoraConfig(r=2, target_modules=list(layers)))

    loader = {"dataset": [{"x": torch.ones(3, 4)}] * 2}
    with pytest.raises(InputError, match=r"weights of \S*attention.out_proj\S? without calling"):
        train(adapted("out_proj", "head"), loader)
    assert train(adapted("attention", "head", "unreached"), loader).status == "finished"


def test_a_chosen_balancing_loss_is_never_left_out(project):
    import transformers

    sizes = {"vocab_size": 10, "hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 2}

    def experts(**settings):
        return transformers.MixtralForCausalLM(transformers.MixtralConfig(**sizes, **heads, **settings))

    ids = torch.tensor(TEXTS[0])
    loader = {"dataset": [{"input_ids": ids, "labels": ids}] * 2}
    with pytest.raises(InputError, match="`output_router_logits: true`"):
        train(experts(router_aux_loss_coef=0.5), loader)
    for settings in (
        {"router_aux_loss_coef": 0.5, "output_router_logits": True},
        {"router_aux_loss_coef": 0.0},
    ):
        assert train(experts(**settings), loader).status == "finished"
