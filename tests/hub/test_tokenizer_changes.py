"""What the workers' guard sees of a tokenizer: each real change, and none of its notes on its own calls."""

import json
from types import SimpleNamespace

import pytest
import torch

from data.loading.changes.snapshot import DatasetSnapshot

pytestmark = pytest.mark.xdist_group("hub")

VOCABULARY = {"<unk>": 0, "<pad>": 1, "a": 2, "b": 3}


@pytest.fixture(params=["fast", "python"])
def tokenizer(request, tmp_path):
    import tokenizers
    import transformers

    options = {"unk_token": "<unk>", "pad_token": "<pad>", "model_max_length": 2}
    if request.param == "fast":
        words = tokenizers.Tokenizer(tokenizers.models.WordLevel(VOCABULARY, "<unk>"))
        words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
        return transformers.PreTrainedTokenizerFast(tokenizer_object=words, **options)
    (tmp_path / "vocab.json").write_text(json.dumps(VOCABULARY))
    (tmp_path / "merges.txt").write_text("#version\na b\n")
    return transformers.CTRLTokenizer(tmp_path / "vocab.json", tmp_path / "merges.txt", **options)


def changed_paths(snapshot):
    return [change.path for change in snapshot.changes()]


def test_calls_of_a_tokenizer_and_training_of_a_collators_model_are_no_change(tokenizer):
    import transformers

    model = torch.nn.Linear(1, 1)
    collate = transformers.DataCollatorForSeq2Seq(tokenizer, model)
    snapshot = DatasetSnapshot(SimpleNamespace(encode=tokenizer), collate)
    rows = [tokenizer(text) for text in ("a abb a b", "b")]
    tokenizer(["a b a", "b"], text_target=["a", "b"], padding=True, truncation=True)
    tokenizer.decode(collate(rows)["input_ids"][0])
    model.weight.data += 1
    model.eval()
    assert changed_paths(snapshot) == []
    collate.label_pad_token_id = 0
    assert changed_paths(snapshot) == ["DataCollatorForSeq2Seq.label_pad_token_id"]


@pytest.mark.parametrize(
    "change",
    [
        lambda tokenizer: tokenizer.add_tokens(["new"]),
        lambda tokenizer: tokenizer.add_tokens(["a"]),
        lambda tokenizer: setattr(tokenizer, "padding_side", "left"),
        lambda tokenizer: setattr(tokenizer, "pad_token", "<unk>"),
    ],
    ids=["new token", "known token", "side", "special token"],
)
def test_a_real_change_to_a_tokenizer_is_seen(tokenizer, change):
    snapshot = DatasetSnapshot(SimpleNamespace(encode=tokenizer))
    change(tokenizer)
    assert changed_paths(snapshot)


@pytest.mark.parametrize("tokenizer", ["fast"], indirect=True)
def test_a_changed_stage_of_a_fast_tokenizer_is_seen(tokenizer):
    from tokenizers import normalizers, pre_tokenizers, processors

    backend = tokenizer.backend_tokenizer
    backend.normalizer = normalizers.BertNormalizer()
    snapshot = DatasetSnapshot(SimpleNamespace(encode=tokenizer))
    backend.normalizer.lowercase = False
    backend.pre_tokenizer = pre_tokenizers.PreTokenizer.custom(SimpleNamespace())
    backend.post_processor = processors.TemplateProcessing("$A b", special_tokens=[("b", 3)])
    stages = {path.rpartition(".")[2] for path in changed_paths(snapshot)}
    assert stages == {"normalizer", "pre_tokenizer", "post_processor"}


def test_a_collator_that_may_use_the_models_weights_is_not_exempt():
    import transformers

    class Scoring(transformers.DataCollatorForSeq2Seq):
        def __call__(self, rows):
            return self.model(rows)

    collate = Scoring(None, torch.nn.Linear(1, 1))
    snapshot = DatasetSnapshot([], collate)
    collate.model.bias.data += 1
    assert changed_paths(snapshot) == ["Scoring.model._parameters['bias']"]


def test_the_word_tokenizer_in_a_name_exempts_nothing():
    class Tokenizer:
        def __init__(self):
            self.vocabulary = {"a": 0}

    dataset = SimpleNamespace(tokenizer=Tokenizer(), tokenizer_shift=0)
    snapshot = DatasetSnapshot(dataset)
    dataset.tokenizer_shift = 1
    dataset.tokenizer.vocabulary["b"] = 1
    assert changed_paths(snapshot) == [
        "SimpleNamespace.tokenizer_shift",
        "SimpleNamespace.tokenizer.vocabulary",
    ]
