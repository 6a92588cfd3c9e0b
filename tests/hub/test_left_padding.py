"""Padding on the left, which moves a text's positions in some models and not in others."""

import pytest
import torch

from concern.errors import InputError
from tests.hub.test_fine_tuning import save_gpt
from tests.hub.test_silent_parts import TEXTS, train

pytestmark = pytest.mark.xdist_group("hub")

SAMPLES = [{"input_ids": ids, "labels": number % 2} for number, ids in enumerate(TEXTS)]


def build(family, head="SequenceClassification"):
    import transformers

    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.AutoConfig.for_model(family, vocab_size=16, pad_token_id=0, **sizes)
    return getattr(transformers, f"AutoModelFor{head}").from_config(config)


@pytest.fixture
def loader(project):
    import transformers

    save_gpt()
    tokenizer = transformers.AutoTokenizer.from_pretrained("gpt", pad_token="0", padding_side="left")
    return {
        "dataset": SAMPLES,
        "collect_fn": transformers.DataCollatorWithPadding(tokenizer),
        "batch_size": 4,
    }


def assert_scored_as_alone(model, loader):
    result = train(model, loader, validation={"data_loaders": {"dev": loader}})
    alone = [result.module.eval()(**loader["collect_fn"]([sample])).loss.item() for sample in SAMPLES]
    assert result.scores["dev"]["loss"] == pytest.approx(sum(alone) / 4)


@pytest.mark.parametrize("family", ["biogpt", "bert"])
def test_a_model_whose_positions_move_is_told_to_pad_on_the_right(loader, family):
    with pytest.raises(InputError, match="`padding_side: right`"):
        train(build(family), loader)
    loader["collect_fn"].tokenizer.padding_side = "right"
    assert_scored_as_alone(build(family), loader)


def test_half_precision_neither_hides_the_move_nor_looks_like_one(loader):
    loader["dataset"] = [{"input_ids": [*ids, 4], "labels": [*ids, 4]} for ids in TEXTS]
    with pytest.raises(InputError, match="`padding_side: right`"):
        train(build("gpt2", "CausalLM").bfloat16(), loader)
    assert train(build("llama", "CausalLM").bfloat16(), loader).status == "finished"


def test_left_padding_is_accepted_if_the_batch_changes_no_answer(loader):
    assert_scored_as_alone(build("llama"), loader)
    assert_scored_as_alone(build("opt"), loader)
    loader["collect_fn"].padding, loader["collect_fn"].max_length = "max_length", 6
    assert_scored_as_alone(build("gpt2"), loader)
