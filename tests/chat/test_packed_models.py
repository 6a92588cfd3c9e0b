"""A packed batch gives each conversation what transformers gives it alone, for many kinds of model."""

import logging

import peft
import pytest
import torch
import transformers
from torch.utils._python_dispatch import TorchDispatchMode

from concern.errors import InputError
from experiment.model.activations import activation_checkpointing
from structure.chat import head
from structure.chat.builder import ChatBuilder

pytestmark = pytest.mark.xdist_group("hub")

CPU = torch.device("cpu")
WORDS, ROW = 53, 24
SIZES = {"vocab_size": WORDS, "hidden_size": 16, "num_hidden_layers": 2, "initializer_range": 0.3}
SIZES |= {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
HEADS = {"num_attention_heads": 2}
DECODER = HEADS | {"intermediate_size": 24, "num_key_value_heads": 1, "head_dim": 8}
PACKED = {
    "llama": DECODER,
    "gpt2": HEADS,
    "mistral": DECODER | {"sliding_window": 3},
    "gemma2": DECODER | {"sliding_window": 3, "final_logit_softcapping": 2.0},
    "gemma3_text": DECODER | {"sliding_window": 3, "layer_types": ["sliding_attention", "full_attention"]},
    "cohere": DECODER | {"logit_scale": 0.3},
    "granite": DECODER | {"logits_scaling": 6.0},
    "mixtral": DECODER | {"num_local_experts": 3},
    "phi": DECODER,  # Its head has a bias.
    "llama4_text": DECODER | {"attention_chunk_size": 4, "intermediate_size_mlp": 24, "num_local_experts": 2},
}
UNPACKED = {
    "mamba": {"state_size": 4},
    "lfm2": DECODER | {"layer_types": ["conv", "full_attention"]},
    "roberta": HEADS | {"intermediate_size": 24, "is_decoder": True},  # It numbers its positions from 1.
}
# Each conversation is (tokens, tokens of its prompt).
ROWS = [[(9, 4), (3, 1), (11, 2)], [(17, 12), (2, 1)]]


def tiny(family, **settings):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, **SIZES | (PACKED | UNPACKED)[family] | settings)
    return transformers.AutoModelForCausalLM.from_config(config).eval()


def packed():
    """Return a batch of ROWS, and each of its conversations as (tokens, labels)."""
    ids = torch.randint(3, WORDS, (len(ROWS), ROW), generator=torch.Generator().manual_seed(1))
    positions, learnt, conversations = torch.zeros_like(ids), [], []
    for row, sizes in enumerate(ROWS):
        start = 0
        for length, prompt in sizes:
            tokens = ids[row, start : start + length]
            positions[row, start : start + length] = torch.arange(length)
            learnt += range(row * ROW + start + prompt - 1, row * ROW + start + length - 1)
            conversations.append((tokens, tokens.masked_fill(torch.arange(length) < prompt, -100)))
            start += length
    targets = torch.cat([ids.flatten()[torch.tensor(learnt) + 1], torch.full((3,), -100)])
    batch = {"input_ids": ids, "position_ids": positions, "learnt": torch.tensor([*learnt, 0, 0, 0])}
    return batch | {"targets": targets}, conversations


def loss_and_gradients(module, loss):
    trained = [parameter for parameter in module.parameters() if parameter.requires_grad]
    gradients = torch.autograd.grad(loss, trained, materialize_grads=True)
    return loss.item(), torch.cat([gradient.flatten() for gradient in gradients])


def assert_as_alone(model):
    """The model's loss and gradients are those from transformers' logits for one conversation at a time."""
    batch, conversations = packed()
    loss, gradients = loss_and_gradients(model, model.eval()(batch)[0])
    logits = [model.module(input_ids=ids[None], use_cache=False).logits[0, :-1] for ids, _ in conversations]
    labels = torch.cat([labels[1:] for _, labels in conversations])
    expected = loss_and_gradients(model, torch.nn.functional.cross_entropy(torch.cat(logits), labels))
    assert loss == pytest.approx(expected[0], rel=1e-5)
    assert (gradients - expected[1]).norm() < 1e-4 * expected[1].norm()


@pytest.fixture(autouse=True)
def small_chunks(monkeypatch):
    monkeypatch.setattr(head, "CPU_CHUNK", 7)


@pytest.mark.parametrize("attention", ["auto", "rows"])
@pytest.mark.parametrize("family", PACKED)
def test_a_packed_batch_gives_the_loss_and_gradients_of_its_conversations_alone(family, attention):
    model = ChatBuilder(tiny(family), attention=attention).build(CPU)
    assert_as_alone(model)
    assert model.scorer.can_pack
    assert model.scorer.transform


@pytest.mark.parametrize("family", UNPACKED)
def test_a_model_that_would_mix_conversations_gets_a_row_for_each(family, caplog):
    with caplog.at_level(logging.INFO, "labrig"):
        assert_as_alone(ChatBuilder(tiny(family)).build(CPU))
    assert "did not keep apart the conversations" in caplog.text


@pytest.mark.parametrize("family", ["llama", "gemma2"])
@pytest.mark.parametrize("settings", [{}, {"target_modules": ["q_proj", "lm_head"]}])
@pytest.mark.filterwarnings("ignore:.*tie_word_embeddings")
def test_adapters_get_their_gradients_through_a_frozen_or_an_adapted_head(family, settings):
    adapter = peft.LoraConfig(**{"target_modules": "all-linear", "init_lora_weights": False} | settings)
    assert_as_alone(ChatBuilder(tiny(family), adapter).build(CPU))


@pytest.mark.parametrize("family", ["llama", "gpt2"])  # GPT-2 passes the mask to its blocks by position.
def test_blocks_that_run_again_keep_the_conversations_apart(family):
    model = ChatBuilder(tiny(family)).build(CPU)
    with activation_checkpointing(model, ["model.layers" if family == "llama" else "transformer.h"]):
        assert_as_alone(model)


def test_eager_attention_keeps_the_conversations_apart():
    model = ChatBuilder(tiny("mistral", attn_implementation="eager")).build(CPU)
    assert_as_alone(model)
    assert (model.scorer.attention, model.scorer.can_pack) == ("eager", True)


def test_a_model_that_changes_its_mask_gets_it_in_full():
    module = tiny("mistral")
    for layer in module.model.layers:
        layer.register_forward_pre_hook(copy_mask, with_kwargs=True)
    model = ChatBuilder(module).build(CPU)
    assert_as_alone(model)
    assert model.scorer.can_pack


def copy_mask(module, args, kwargs):
    mask = kwargs["attention_mask"]
    return args, kwargs | {"attention_mask": None if mask is None else mask[..., : mask.shape[-1]].clone()}


@pytest.mark.parametrize("change", [lambda logits: logits + torch.arange(WORDS) / 9, torch.asinh])
def test_a_model_with_logits_of_its_own_kind_computes_them_itself(change):
    module = tiny("llama")
    module.register_forward_hook(lambda _, inputs, output: setattr(output, "logits", change(output.logits)))
    model = ChatBuilder(module).build(CPU)
    assert_as_alone(model)
    assert model.scorer.transform is None


class Logits(TorchDispatchMode):
    """Records the number of positions in each product of matrices that gives logits."""

    def __init__(self):
        super().__init__()
        self.positions = []

    def __torch_dispatch__(self, operator, types, arguments=(), keywords=None):
        result = operator(*arguments, **(keywords or {}))
        if operator is torch.ops.aten.mm.default and result.shape[1] == WORDS:
            self.positions.append(len(result))
        return result


@pytest.mark.parametrize("is_head_frozen", [True, False])
def test_logits_are_made_in_chunks_for_learnt_positions_only_and_none_are_kept(is_head_frozen):
    adapter = peft.LoraConfig(target_modules="all-linear") if is_head_frozen else None
    model = ChatBuilder(tiny("llama"), adapter).build(CPU)
    batch, _ = packed()
    model.prepare_count(batch)
    storages = []

    def keep(tensor):
        if tensor.ndim == 2 and tensor.shape[1] == WORDS and len(tensor) <= 7:
            storages.append(torch.multiprocessing.reductions.StorageWeakRef(tensor.untyped_storage()))
        return tensor.detach()

    with Logits() as logits, torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
        loss = model(batch)[0]
    assert loss.requires_grad
    assert all(storage.expired() for storage in storages)
    assert max(logits.positions) == 7
    assert sum(logits.positions) <= model.loss_count(batch) + 1  # The model itself makes one position's.


def test_the_routers_balancing_loss_is_trained_on_and_not_validated():
    model = ChatBuilder(tiny("mixtral", output_router_logits=True, router_aux_loss_coef=0.5)).build(CPU)
    batch, _ = packed()
    terms = model.train()(batch)[0]
    assert terms["token_loss"] == model.eval()(batch)[0]
    assert terms["router_loss"].requires_grad
    model.scorer = None
    model.prefers_rows = True
    assert model.train()(batch)[0]["router_loss"].item() == pytest.approx(terms["router_loss"].item())


def test_a_model_that_sees_later_tokens_is_refused():
    model = ChatBuilder(tiny("roberta", is_decoder=False)).build(CPU)
    with pytest.raises(InputError, match="depended on later tokens"):
        model(packed()[0])
