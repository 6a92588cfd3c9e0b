"""A language model learns its end token, also when that token pads."""

import pytest
import torch

import labrig
from data.loading.loader import DataLoader
from data.text.rows import tokenize_rows
from tests.hub.test_fine_tuning import save_gpt

pytestmark = pytest.mark.xdist_group("hub")

END, IGNORED = 0, -100


@pytest.fixture
def tokenizer(project):
    import transformers

    save_gpt()
    return transformers.AutoTokenizer.from_pretrained("gpt", eos_token="0", pad_token="0")


def test_the_end_token_is_a_label_although_it_also_pads(tokenizer):
    from transformers import DataCollatorForLanguageModeling

    class AnswersOnly(DataCollatorForLanguageModeling):
        def torch_call(self, examples):
            batch = super().torch_call(examples)
            batch["labels"][:, :2] = IGNORED
            return batch

    def labels(samples, collator=DataCollatorForLanguageModeling):
        loader = DataLoader(dataset=samples, collect_fn=collator(tokenizer, mlm=False))
        return loader.collate(samples)["labels"].tolist()

    rows = [[5, END, 6, END], [7, END], [8, 9]]
    masked = [{"input_ids": row, "attention_mask": [1] * len(row)} for row in rows]
    expected = [[5, END, 6, END], [7, END, IGNORED, IGNORED], [8, 9, IGNORED, IGNORED]]
    assert labels(masked) == labels(rows) == labels([{"input_ids": row} for row in rows]) == expected
    assert labels([{"input_ids": [7, END, END, END]}]) == expected[1:2]
    assert labels(masked, AnswersOnly)[0] == [IGNORED, IGNORED, 6, END]
    window = {"input_ids": torch.tensor([4, END, 5, 0]), "labels": torch.tensor([IGNORED, END, 5, IGNORED])}
    assert labels([window]) == [window["labels"].tolist()]
    tokenizer.padding_side = "left"
    assert labels(masked)[1] == labels(rows)[1] == [IGNORED, IGNORED, 7, END]


def test_labels_of_different_lengths_are_padded_and_their_prompts_stay_ignored(tokenizer):
    import transformers

    samples = [
        {"input_ids": [5, 6, 7, END], "labels": [IGNORED, IGNORED, 7, END]},
        {"input_ids": [8, 9], "labels": torch.tensor([IGNORED, 9])},
    ]

    def labels(collator, samples=samples):
        return DataLoader(dataset=samples, collect_fn=collator).collate(samples)["labels"].tolist()

    expected = [[IGNORED, IGNORED, 7, END], [IGNORED, 9, IGNORED, IGNORED]]
    causal = transformers.DataCollatorForLanguageModeling(tokenizer, mlm=False)
    padding = transformers.DataCollatorWithPadding(tokenizer)
    assert labels(causal) == labels(padding) == expected
    assert labels(padding, [{"input_ids": [8, 9], "labels": [0.5, 1.0]}]) == [[0.5, 1.0]]
    assert labels(padding, [{"input_ids": [8], "labels": 3}]) == [3]
    tokenizer.mask_token = "1"
    masking = transformers.DataCollatorForLanguageModeling(tokenizer, mlm_probability=1.0)
    assert labels(masking) == [[IGNORED, IGNORED, 7, IGNORED], expected[1]]
    tokenizer.padding_side = "left"
    causal.pad_to_multiple_of = padding.pad_to_multiple_of = 3
    assert labels(causal)[1] == labels(padding)[1] == [*[IGNORED] * 5, 9]


@pytest.mark.parametrize("is_stream", [False, True], ids=["rows", "stream"])
def test_a_language_model_trains_only_once_it_is_clear_whether_its_texts_end(tokenizer, is_stream):
    import datasets
    import transformers

    class Ends:
        def before_train(self, trainer):
            trainer.module.register_forward_pre_hook(self.note, with_kwargs=True)

        def note(self, module, arguments, keywords):
            self.last_label = keywords["labels"][0, -1].item()

    def last_label(text, **keys):
        rows = datasets.Dataset.from_dict({"text": [text] * 2})
        dataset = tokenize_rows(rows.to_iterable_dataset() if is_stream else rows, tokenizer, "text", **keys)
        collator = transformers.DataCollatorForLanguageModeling(tokenizer, mlm=False)
        loader = {"dataset": dataset, "collect_fn": collator, "batch_size": 2}
        model = transformers.AutoModelForCausalLM.from_pretrained("gpt")
        experiment = {
            "structure": {"builder": {"model": model, "call": "keywords"}},
            "train": {"data_loader": loader, "scheduler": {"optimizer": "SGD"}, "steps": 1},
            "hooks": [ends := Ends()],
        }
        labrig.load(experiment).train()
        return ends.last_label

    with pytest.raises(labrig.InputError, match=r"never learn to stop.*`add_end_token: true`"):
        last_label("5 6 7")
    assert last_label("5 6 7", add_end_token=True) == last_label("5 6 7 0") == END
    assert last_label("5 6 7", add_end_token=False) == 7
