"""Continuing prompts, with a byte-level model or a causal language model from transformers."""

import logging
import math
from argparse import Namespace
from collections.abc import Iterator
from typing import Any

import torch

from concern.config.plan import calls_in
from concern.errors import InputError
from concern.seeding import seed_globals
from concern.stdio import print_result
from data.text.windows import TextWindows
from experiment.inference.declarations import is_causal_transformer
from experiment.inference.loading import choose_loader
from experiment.inference.preparation import datasets_in, is_subclass
from experiment.inference.preprocessors import find_preprocessors, published_preprocessors, tokenizer_among
from experiment.inference.pretrained import origin_of
from experiment.inference.trained import LoadedModel
from structure.language.generating import generate_bytes, replace_unprintable
from structure.language.model import ByteTransformer

log = logging.getLogger("labrig")

DEFAULT_LENGTH = 200
DEFAULT_TEMPERATURE = 0.8


def continue_prompts(trained: LoadedModel, prompts: list[str], flags: Namespace) -> Iterator[dict[str, str]]:
    """Generate a continuation of each prompt. With `--output` yield it as a dict, and otherwise print it."""
    length = DEFAULT_LENGTH if flags.length is None else flags.length
    temperature = DEFAULT_TEMPERATURE if flags.temperature is None else flags.temperature
    if not (prompts and all(prompts)):
        raise InputError("give a text to go on from, or name a loader with --data")
    if length < 1 or not 0 <= temperature < math.inf:
        raise InputError("--length must be at least 1, and --temperature at least 0")
    generate = continue_with_tokens if is_causal_transformer(trained.module) else continue_with_bytes
    for index, prompt in enumerate(prompts):
        continuation = generate(trained, prompt, length, temperature, index)
        if flags.output:
            yield {"prompt": prompt, "continuation": continuation}
        else:
            print_result(replace_unprintable(prompt + continuation))


def byte_context(trained: LoadedModel) -> int:
    """Return the context length of a byte-level model, or raise InputError if the model is not byte-level.

    A user's model counts as byte-level if its dataset is TextWindows, and its context is the window length.
    """
    if isinstance(trained.module, ByteTransformer):
        return trained.module.context
    for dataset in datasets_in(choose_loader(trained.config)):
        if is_subclass(dataset.component, TextWindows):
            return trained.build(dataset).length
    raise InputError(
        "a prompt needs a ByteTransformer, a model that is scored on TextWindows, or a causal model of "
        "transformers; for any other, name a class of your own with the key `task`"
    )


@torch.no_grad()
def continue_with_bytes(
    trained: LoadedModel, prompt: str, length: int, temperature: float, index: int
) -> str:
    """Return the text of the `length` bytes that a byte-level model generates after the prompt.

    `index` is the prompt's position among the prompts, and seeds the sampling.
    """
    context = byte_context(trained)
    prompt_bytes = prompt.encode(errors="surrogateescape")
    if len(prompt_bytes) > context:
        log.warning(f"the model reads only the last {context} of the prompt's {len(prompt_bytes)} bytes")

    def model(batch: Any, training: bool) -> Any:
        """Call the trained model or its ONNX file, with the signature that generation expects."""
        return trained.predict(batch)

    seed_globals(trained.config.seed, "prompt", index, device=trained.device)
    return generate_bytes(model, prompt_bytes, context, length, temperature, trained.device).decode(
        errors="replace"
    )


def find_tokenizer(trained: LoadedModel) -> Any:
    """Return the default loader's first `tokenizer` argument, or else the one that an export would hold."""
    loader = choose_loader(trained.config)
    for plan in calls_in(loader):
        if tokenizer := plan.arguments.get("tokenizer"):
            return trained.build(tokenizer)
    if tokenizer := tokenizer_among(find_preprocessors(trained, loader)):
        return tokenizer
    origin = origin_of(trained, trained.module)
    if origin.name and (tokenizer := tokenizer_among(published_preprocessors(origin.name, origin.revision))):
        log.info(f"the experiment has no tokenizer, so that of {origin.name} is taken")
        return tokenizer
    raise InputError(
        "a prompt needs a tokenizer; make it an argument or an attribute of the validation dataset or of its "
        "`collect_fn`"
    )


def encode_prompt(tokenizer: Any, prompt: str) -> list[int]:
    """Return a prompt's tokens, without an end token that the tokenizer appends, since the text goes on."""
    tokens = list(tokenizer(prompt)["input_ids"])
    has_end = len(tokens) > 1 and tokens[-1] == getattr(tokenizer, "eos_token_id", None)
    return tokens[:-1] if has_end and not prompt.endswith(tokenizer.eos_token) else tokens


def count_virtual_tokens(module: Any) -> int:
    """Return the number of positions that a prompt or a prefix learnt with peft takes up, or 0."""
    return getattr(getattr(module, "active_peft_config", None), "num_virtual_tokens", None) or 0


@torch.no_grad()
def continue_with_tokens(
    trained: LoadedModel, prompt: str, length: int, temperature: float, index: int
) -> str:
    """Return the text of up to `length` tokens that transformers' `generate` adds to a prompt.

    `index` is the prompt's position among the prompts, and seeds the sampling. A `temperature` of 0 means
    greedy decoding.
    """
    if trained.source.onnx:
        raise InputError("transformers generates with the model itself; use its checkpoint, not an ONNX file")
    tokenizer = find_tokenizer(trained)
    seed_globals(trained.config.seed, "prompt", index, device=trained.device)
    module: Any = trained.module
    prompt_tokens = torch.tensor([encode_prompt(tokenizer, prompt)], device=trained.device)
    count = prompt_tokens.shape[1]
    positions = getattr(module.config, "max_position_embeddings", None)
    room = positions - count_virtual_tokens(module) - count if positions else length
    if not count or room < 1:
        raise InputError(f"the prompt has {count} tokens, but the model takes 1 to {count + room - 1}")
    if room < length:
        log.warning(f"the model has room for only {room} more tokens")
    sampling = {"do_sample": True, "temperature": temperature} if temperature else {"do_sample": False}
    all_tokens = module.generate(
        input_ids=prompt_tokens,
        attention_mask=torch.ones_like(prompt_tokens),
        max_new_tokens=min(length, room),
        **sampling,
    )
    # Decoded alone, the added tokens would lose the space that comes before the first.
    prompt_text = tokenizer.decode(prompt_tokens[0], skip_special_tokens=True)
    return tokenizer.decode(all_tokens[0], skip_special_tokens=True)[len(prompt_text) :]
