"""Whatever is added to a pretrained model in order to be trained gets a gradient and an optimizer."""

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import labrig
from concern.errors import InputError
from tests.hub.test_loads import CLASSES, SIZES, TEXTS, auto, lora, saved  # noqa: F401
from tests.hub.test_silent_parts import train

pytestmark = pytest.mark.xdist_group("hub")

LOADER = {"dataset": [{"x": torch.ones(4)}] * 2}


class Headed(nn.Module):
    """An adapted body under a head that trains, so that the loss has a gradient whatever the adapter does."""

    def __init__(self, run=lambda body, x: body(x)):
        import peft

        super().__init__()
        config = peft.LoraConfig(r=2, target_modules=["0"])
        self.first, self.head = nn.Linear(4, 4), nn.Linear(4, 1)
        self.body = peft.get_peft_model(nn.Sequential(nn.Linear(4, 4)), config)
        self.run = run

    def forward(self, x):
        return {"loss": self.head(self.run(self.body, self.first(x))).square().mean()}


def changed(change):
    model = Headed()
    change(model.body)
    return model


def settings(**keys):
    return {"data_loader": LOADER, "steps": 2, "scheduler": {"optimizer": "SGD"}, **keys}


def test_an_adapter_that_would_get_no_gradient_is_named_with_the_cause(project):
    def add_to_frozen(body):
        body.add_adapter("second", body.peft_config["default"])
        nn.init.ones_(body.base_model.model[0].lora_B["default"].weight)
        body.set_requires_grad("default", False)

    for model, cause in (
        (Headed(torch.no_grad()(lambda body, x: body(x))), "under `no_grad`"),
        (Headed(lambda body, x: body(x).detach()), "detached"),
        (changed(lambda body: body.requires_grad_(False)), "it is frozen"),
        (changed(add_to_frozen), "`set_adapter`"),
        (changed(lambda body: body.merge_adapter()), "`unmerge_adapter`"),
    ):
        with pytest.raises(InputError, match=f"would learn nothing, since .*{cause}"):
            train(model, LOADER)


def test_an_adapter_may_be_idle_on_purpose_or_learn_inside_a_checkpoint(project):
    class Unfreezing:
        def after_step(self, trainer, *_):
            trainer.model.requires_grad_(True)

    assert train(Headed(), None, train=settings(frozen=["body"])).status == "finished"
    assert train(Headed(lambda body, x: x), LOADER).status == "finished"
    frozen = changed(lambda body: body.requires_grad_(False))
    assert train(frozen, LOADER, hooks=[Unfreezing()]).status == "finished"
    model = train(Headed(lambda body, x: checkpoint(body, x, use_reentrant=True)), LOADER).module
    assert model.body.base_model.model[0].lora_B["default"].weight.any()


def test_an_adapter_and_a_new_head_need_an_optimizer(saved):  # noqa: F811
    model = Headed()
    scheduler = {"optimizer": torch.optim.SGD(model.head.parameters())}
    with pytest.raises(InputError, match=r"no optimizer has \S+lora_A"):
        train(model, None, train=settings(scheduler=scheduler))

    class BodyOnly(labrig.Trainer):
        def build_optimizers(self):
            return {"": torch.optim.SGD(self.model.module.bert.encoder.parameters())}

    with pytest.raises(InputError, match=r"no optimizer has bert.pooler"):
        train(auto("SequenceClassification", "bert"), CLASSES, trainer=BodyOnly())


def test_a_target_outside_the_chosen_layers_is_named(saved):  # noqa: F811
    with pytest.raises(InputError, match="`target_modules` has `embed_tokens`"):
        train(lora(auto("CausalLM", "llama"), "q_proj", "embed_tokens", layers_to_transform=[1]), TEXTS)
    model = lora(auto("CausalLM", "llama"), "q_proj", layers_to_transform=[1])
    assert train(model, TEXTS).status == "finished"


@pytest.mark.filterwarnings("ignore")
def test_checkpointing_changes_nothing_of_a_prefix_or_a_balancing_loss(saved):  # noqa: F811
    import transformers

    def trained(model, **keys):
        return train(model, None, train=settings(data_loader=TEXTS, **keys)).module.state_dict()

    config = {"class": "peft.PrefixTuningConfig", "task_type": "CAUSAL_LM", "num_virtual_tokens": 2}
    prefixed = {"class": "peft.get_peft_model", "model": auto("CausalLM", "llama"), "peft_config": config}
    checkpointed = trained(prefixed, activation_checkpointing=["LlamaDecoderLayer"])
    torch.testing.assert_close(checkpointed, trained(prefixed), rtol=0, atol=0)

    def experts(is_checkpointed):
        balancing = {"output_router_logits": True, "router_aux_loss_coef": 10.0}
        config = transformers.MixtralConfig(num_hidden_layers=1, num_key_value_heads=2, **SIZES, **balancing)
        model = transformers.MixtralForCausalLM(config)
        if is_checkpointed:
            model.gradient_checkpointing_enable({"use_reentrant": True})
        return model

    results = [trained({"class": experts, "is_checkpointed": switch}) for switch in (False, True)]
    torch.testing.assert_close(*results, rtol=0, atol=0)
