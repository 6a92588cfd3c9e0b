"""Generating text with a decoder or an encoder-decoder of transformers."""

import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Annotated, Any

import torch
from pydantic import Field, NonNegativeInt, PositiveInt
from torch import nn

from concern.chat_templates import turn_end_ids
from concern.errors import InputError, UndeclaredError
from concern.seeding import seed_globals
from concern.tensors import to_device
from structure.generation_settings import generation_settings_moved
from structure.joined import users_module
from structure.keywords import Keywords, without_adapters
from structure.language.questions import Question, before_end, chat_questions, questions_in

log = logging.getLogger("labrig")


@dataclass
class Answer:
    """What a model wrote for one prompt.

    Args:
        text: The generated text, without special tokens. It is None if nothing was asked of the model.
        is_cut: Whether the text reached the limit of its length before the model ended it.
        prompt: The prompt as the model saw it, with its special tokens.
        reference: The true answer, if the data has one.
    """

    text: str | None
    is_cut: bool = False
    prompt: str = ""
    reference: str | None = None

    def __str__(self) -> str:
        return self.text or ""


@dataclass
class TextGenerator:
    """Let a model of transformers write an answer to each sample's prompt. The output is a list of `Answer`.

    The settings that are left out are those of the model's generation config.

    Args:
        tokenizer: The model's tokenizer.
        max_new_tokens: The limit of an answer's length.
        shown_tokens: The limit if the answers are only shown, and no measurer scores them.
        temperature: 0 always takes the likeliest token, and a higher value samples.
        top_p: Sample only from the likeliest tokens whose probabilities add up to this.
        top_k: Sample only from this many tokens, or with 0 from all.
        repetition_penalty: A value above 1 makes the tokens that have occurred less likely.
        num_beams: The number of beams to search with.
        end_tokens: Tokens that end an answer, beside those of the model, the tokenizer and its chat template.
        batch_size: How many prompts are answered together without sampling. More than 1 is much faster on a
            GPU, but rounds differently, so a near tie may give another token.
    """

    tokenizer: Callable[..., Any]
    max_new_tokens: PositiveInt = 256
    shown_tokens: PositiveInt = 64
    temperature: Annotated[float, Field(ge=0, allow_inf_nan=False)] = 0
    top_p: Annotated[float, Field(gt=0, le=1)] | None = None
    top_k: NonNegativeInt | None = None
    repetition_penalty: Annotated[float, Field(gt=0, allow_inf_nan=False)] | None = None
    num_beams: PositiveInt | None = None
    end_tokens: Sequence[str] = ()
    batch_size: PositiveInt = 1
    has_reported_cut: bool = field(default=False, init=False, repr=False)

    def __post_init__(self) -> None:
        """Raise InputError for a setting that would have no effect."""
        if not self.temperature and (self.top_p is not None or self.top_k is not None):
            raise InputError("`top_p` and `top_k` limit sampling, so they need a `temperature` above 0")
        tokenizer: Any = self.tokenizer
        for token in self.end_tokens:
            if token not in tokenizer.get_vocab():
                raise InputError(f"`end_tokens`: {token!r} is not a token of the tokenizer")

    def run_model(self, model: nn.Module, batch: Any, *, seed: int, limit: int | None = None) -> list[Answer]:
        """Return an answer for each sample of a batch. With a `limit`, only that many are generated.

        The random numbers of sampling depend only on `seed` and the prompt.
        """
        module: Any = users_module(model)
        questions = self.questions_of(model, batch)
        answers = [Answer(None, reference=question.reference) for question in questions]
        indices = [index for index, question in enumerate(questions) if question.inputs][:limit]
        length = self.max_new_tokens if limit is None else min(self.max_new_tokens, self.shown_tokens)
        for group in self.groups_of(module, questions, indices, length):
            if self.temperature:
                seed_globals(seed, "answer", *questions[group[0]].tokens, device=module.device)
            group_answers = self.generate(module, [questions[index] for index in group], length)
            for index, answer in zip(group, group_answers, strict=True):
                answers[index] = answer
        if limit is None and not self.has_reported_cut and any(answer.is_cut for answer in answers):
            self.has_reported_cut = True
            log.warning(
                f"some answers were cut, at the {length} tokens of `max_new_tokens` or at the end of the "
                "model's context"
            )
        return answers

    def questions_of(self, model: nn.Module, batch: Any) -> list[Question]:
        """Return each sample's prompt and true answer. Raise UndeclaredError if the model cannot answer."""
        module = users_module(model)
        keys = batch.keys() if isinstance(batch, Mapping) else set()
        if not can_generate(module):
            raise UndeclaredError(
                f"{type(self).__name__} needs a model of transformers that generates text, which "
                f"{type(without_adapters(module)).__name__} is not; load it with a class such as "
                "AutoModelForCausalLM or AutoModelForSeq2SeqLM"
            )
        if keys - {"id"} == {"prompts", "references"}:  # These are the rows of `labrig predict --data`.
            return list(map(Question.from_tokens, batch["prompts"], batch["references"]))
        arguments = (without_adapters(module), self.tokenizer, self.end_token_ids(module))
        if isinstance(model, Keywords):
            return questions_in(model.keywords(batch, needs_labels=False), *arguments)
        if keys >= {"input_ids", "labels", "learnt"}:
            return chat_questions(batch, *arguments)
        raise UndeclaredError(f"{type(self).__name__} needs chat data, or a builder with `call: keywords`")

    def represent(self, batch: Any, pred: list[Answer]) -> list[Answer]:
        """Return the answers as they are. A subclass may change them, such as to keep only a final number."""
        return pred

    def output_and_target(self, output: list[Answer]) -> tuple[list[str | None], list[str | None]]:
        """Return the generated texts and the true ones, for a metric, without the spaces around them."""
        return (
            [answer.text and answer.text.strip() for answer in output],
            [answer.reference and answer.reference.strip() for answer in output],
        )

    def records(self, batch: Any, output: list[Answer]) -> list[dict[str, Any]]:
        """Return what `labrig predict --data` writes for each sample."""
        records = []
        for answer in output:
            record: dict[str, Any] = {"answer": answer.text, "is_cut": answer.is_cut}
            if answer.text is None:
                record = {"skipped": "it has no prompt"}
            elif answer.reference is not None:
                record["reference"] = answer.reference
            records.append(record)
        return records

    def end_token_ids(self, module: Any) -> list[int]:
        """Return all tokens that end an answer."""
        tokenizer: Any = self.tokenizer
        configured = module.generation_config.eos_token_id
        tokens = list(configured) if isinstance(configured, list | tuple) else [configured]
        with suppress(InputError):  # There may be no chat template.
            tokens += turn_end_ids(tokenizer)
        tokens += [*tokenizer.convert_tokens_to_ids(list(self.end_tokens)), tokenizer.eos_token_id]
        return [token for token in dict.fromkeys(tokens) if token is not None]

    def generation_settings(self, module: Any) -> dict[str, Any]:
        """Return the entries of the model's generation config that this generator replaces."""
        optional = {
            name: getattr(self, name) for name in ("top_p", "top_k", "repetition_penalty", "num_beams")
        }
        settings = {name: value for name, value in optional.items() if value is not None}
        if end_tokens := self.end_token_ids(module):
            settings["eos_token_id"] = end_tokens
        if self.temperature:
            return settings | {"do_sample": True, "temperature": float(self.temperature)}
        # transformers warns of settings for sampling that stay in the config.
        return settings | {"do_sample": False} | dict.fromkeys(("temperature", "top_p", "top_k", "min_p"))

    def groups_of(
        self, module: Any, questions: list[Question], indices: list[int], length: int
    ) -> Iterator[list[int]]:
        """Yield the `indices` of the questions in groups that can be answered together.

        Those are texts of similar lengths that leave the model room for `length` more tokens.
        """
        joinable = []
        for index in indices:
            question = questions[index]
            is_text = question.inputs.keys() <= {"input_ids", "attention_mask"}
            if is_text and not self.temperature and room_for(module, question, length) == length:
                joinable.append(index)
            else:
                yield [index]
        joinable.sort(key=lambda index: len(questions[index].tokens))
        for start in range(0, len(joinable), self.batch_size):
            yield joinable[start : start + self.batch_size]

    @torch.no_grad()
    def generate(self, module: Any, questions: list[Question], length: int) -> list[Answer]:
        """Return an answer of up to `length` tokens to each question of a group from `groups_of`."""
        tokenizer: Any = self.tokenizer
        answers = [
            Answer("", True, tokenizer.decode(question.tokens), question.reference) for question in questions
        ]
        settings = self.generation_settings(module)
        end_tokens = settings.get("eos_token_id", [])
        length = room_for(module, questions[0], length)
        if length < 1:
            return answers
        is_decoder = not module.config.is_encoder_decoder
        inputs = questions[0].inputs
        if "input_ids" in inputs:
            inputs = inputs | pad_prompts([question.tokens for question in questions], on_left=is_decoder)
        if end_tokens and (is_decoder or module.generation_config.pad_token_id is None):
            settings["pad_token_id"] = end_tokens[0]
        # Compiling again for each length would be slow, and could give the training other kernels.
        with torch.compiler.set_stance("force_eager"), generation_settings_moved(module):
            rows = module.generate(
                **to_device(inputs, module.device),
                **settings,
                max_new_tokens=length,
                max_length=None,
                num_return_sequences=1,
                return_dict_in_generate=False,
                use_cache=True,
                synced_gpus=False,  # In a sharded validation, each process has other prompts, or none.
            ).tolist()
        for question, answer, row in zip(questions, answers, rows, strict=True):
            if is_decoder:
                row = row[inputs["input_ids"].shape[1] :]
            elif row[:1] == [module.generation_config.decoder_start_token_id]:  # BART's is an end token.
                row = row[1:]
            tokens = before_end(row, end_tokens)
            answer.text = self.decode(question.tokens if is_decoder else [], tokens)
            answer.is_cut = len(tokens) >= length
        return answers

    def decode(self, prompt: list[int], tokens: list[int]) -> str:
        """Return the text that `tokens` add to `prompt`. Decoded alone, they might lose their first space."""
        tokenizer: Any = self.tokenizer
        start, whole = (
            tokenizer.decode(part, skip_special_tokens=True) for part in (prompt, prompt + tokens)
        )
        return whole[len(start) :] if whole.startswith(start) else self.decode([], tokens)


def can_generate(module: Any) -> bool:
    """Return whether a module is a model of transformers that generates text, with or without peft."""
    base: Any = without_adapters(module)
    return hasattr(base, "can_generate") and base.can_generate()


def room_for(module: Any, question: Question, length: int) -> int:
    """Return how many of `length` new tokens fit into the model's context. It is below 1 if none does."""
    positions = getattr(module.config.get_text_config(decoder=True), "max_position_embeddings", None)
    if not positions:
        return length
    if module.config.is_encoder_decoder:
        return min(length, positions - 1)
    # A prompt or a prefix that was learnt with peft takes up positions too.
    virtual_tokens = getattr(getattr(module, "active_peft_config", None), "num_virtual_tokens", None) or 0
    return min(length, positions - virtual_tokens - len(question.tokens))


def pad_prompts(prompts: list[list[int]], on_left: bool) -> dict[str, torch.Tensor]:
    """Return the `input_ids` and the `attention_mask` of prompts that are padded to one length.

    Each is padded with its own first token, since a repetition penalty counts masked tokens too.
    """
    width = max(map(len, prompts))
    input_ids = torch.tensor([prompt[:1] * width for prompt in prompts])
    mask = torch.zeros_like(input_ids)
    for row, prompt in enumerate(prompts):
        span = slice(width - len(prompt), None) if on_left else slice(len(prompt))
        input_ids[row, span] = torch.tensor(prompt)
        mask[row, span] = 1
    return {"input_ids": input_ids, "attention_mask": mask}
