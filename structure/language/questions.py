"""Splitting a batch into what the model may see of each sample, and the true answer that it must not see."""

import inspect
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise, takewhile
from typing import Any

import torch
from torch import Tensor

from concern.errors import UndeclaredError
from structure.label_use import NO_TARGET

# Beside `input_ids`, these arguments of transformers' models hold the answer or describe the batch's layout.
NOT_IN_PROMPT = ("labels", "shift_labels", "position_ids", "use_cache", "cache_position")


@dataclass
class Question:
    """One sample's prompt and true answer.

    Args:
        inputs: The arguments of `generate`, as an unpadded batch of one. It is empty if there is no prompt.
        reference: The true answer, or None if the sample has none.
        has_end: Whether the true answer's labels include the token that ends it.
    """

    inputs: dict[str, Tensor]
    reference: str | None = None
    has_end: bool = True

    @classmethod
    def from_tokens(cls, tokens: Sequence[int] | None, reference: str | None = None) -> "Question":
        """Return the question whose prompt has these tokens."""
        return cls({"input_ids": torch.tensor([tokens])} if tokens else {}, reference)

    @property
    def tokens(self) -> list[int]:
        """The prompt's tokens. There are none if the model's input is a sound or an image."""
        return self.inputs["input_ids"][0].tolist() if "input_ids" in self.inputs else []


def questions_in(
    keywords: Mapping[str, Any], base: Any, tokenizer: Any, end_tokens: Sequence[int]
) -> list[Question]:
    """Return the question of each sample, given the keywords with which training calls the model `base`.

    An encoder-decoder's answer is its `labels`. A decoder's answer is the last run of tokens that have a
    label, and its prompt is all that comes before.
    """
    questions = []
    for sample in samples_in(keywords, base):
        labels = sample.get("labels", sample.get("shift_labels"))
        inputs = {name: value for name, value in sample.items() if name not in NOT_IN_PROMPT}
        if labels is None:
            questions.append(Question(inputs))
            continue
        if not base.config.is_encoder_decoder:
            start, labels = last_answer(sample["input_ids"][0], labels[0])
            inputs = select_tokens(inputs, slice(start)) if start else {}
        tokens = [token for token in labels.flatten().tolist() if token >= 0]
        answer = before_end(tokens, end_tokens)
        reference = tokenizer.decode(answer, skip_special_tokens=True) if tokens else None
        questions.append(Question(inputs, reference, has_end=len(answer) < len(tokens)))
    return questions


def chat_questions(
    batch: Mapping[str, Tensor], base: Any, tokenizer: Any, end_tokens: Sequence[int]
) -> list[Question]:
    """Return the question of each conversation in a batch of chat data, or of each pair of preferences.

    The true answer is the last turn of the assistant, and for a pair the chosen one. A conversation that was
    cut inside that turn has none, since no whole answer could equal a part of one.
    """
    labels = batch["labels"].clone()
    if "pairs" in batch:
        is_rejected = batch["answers"] % 2 == 1
        labels.view(-1)[batch["learnt"][is_rejected] + 1] = NO_TARGET
    return [
        question if question.has_end else Question(question.inputs)
        for question in questions_in({**batch, "labels": labels}, base, tokenizer, end_tokens)
        if question.reference is not None  # The others are padding and rejected answers.
    ]


def samples_in(keywords: Mapping[str, Any], base: Any) -> Iterator[dict[str, Tensor]]:
    """Yield each sample's tensors as a batch of one, without padding and without a decoder's inputs.

    A row in which `position_ids` restart holds several samples.
    """
    accepted_names = {*inspect.signature(base.forward).parameters, "shift_labels"}
    tensors = {
        name: value
        for name, value in keywords.items()
        if isinstance(value, Tensor) and name in accepted_names and not name.startswith("decoder_")
    }
    if base.main_input_name not in tensors:
        raise UndeclaredError(
            f"generating text needs the batch's `{base.main_input_name}`, but it has {', '.join(keywords)}; "
            "name its key with the builder's `inputs`"
        )
    row_count = len(tensors[base.main_input_name])
    for name, tensor in tensors.items():
        if tensor.shape[:1] != (row_count,):
            raise UndeclaredError(
                f"the batch's `{name}` has no row for each sample, so its prompts cannot be told apart; "
                "leave it out with the builder's `inputs`"
            )
    is_decoder = not base.config.is_encoder_decoder
    for row in range(row_count):
        sample = {name: tensor[row : row + 1] for name, tensor in tensors.items()}
        if "input_ids" not in sample:
            yield sample
        elif "attention_mask" in sample and sample["attention_mask"].shape == sample["input_ids"].shape:
            # An encoder-decoder's labels may have the length of its input by chance.
            kept = {} if is_decoder or "labels" not in sample else {"labels": sample["labels"]}
            yield select_tokens(sample, sample["attention_mask"][0].bool()) | kept
        elif is_decoder and "position_ids" in sample:
            starts = (sample["position_ids"][0].diff() != 1).nonzero().flatten() + 1
            for start, end in pairwise([0, *starts.tolist(), None]):
                yield select_tokens(sample, slice(start, end))
        else:
            yield sample


def select_tokens(sample: Mapping[str, Tensor], positions: slice | Tensor) -> dict[str, Tensor]:
    """Return a sample's tensors, with only these positions of each that has a value for every token."""
    shape = sample["input_ids"].shape
    return {name: value[:, positions] if value.shape == shape else value for name, value in sample.items()}


def last_answer(tokens: Tensor, labels: Tensor) -> tuple[int, Tensor]:
    """Return the position in a decoder's `tokens` at which the last run of labels starts, and those labels.

    The position is 0 if there is no prompt, as in plain text, where all tokens but the first have a label.
    """
    positions = (labels != NO_TARGET).nonzero().flatten()
    if not len(positions):
        return len(tokens), labels[:0]
    gaps = (positions.diff() != 1).nonzero().flatten()
    start, end = int(positions[gaps[-1] + 1 if len(gaps) else 0]), int(positions[-1]) + 1
    answer = labels[start:end]
    if not torch.equal(answer, tokens[start:end]):  # The labels are shifted: each is the next token.
        start += 1
    return (start if start > 1 else 0), answer


def before_end(tokens: Sequence[int], end_tokens: Sequence[int]) -> list[int]:
    """Return the tokens that come before the first of the `end_tokens`."""
    return list(takewhile(lambda token: token not in end_tokens, tokens))
