"""The labels that transformers' collator makes when the end token also pads."""

import pytest
import torch

from data.loading.loader import DataLoader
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
