"""Continuing prompts, with a byte-level model or a language model from transformers."""

import logging
import math
from argparse import Namespace
from collections.abc import Iterator
from typing import Any

import torch

from concern.errors import InputError
from concern.seeding import seed_globals
from concern.stdio import print_result
from data.text.windows import TextWindows
from experiment.inference.loading import choose_loader
from experiment.inference.preparation import datasets_in, is_subclass
from experiment.inference.trained import LoadedModel
from experiment.tasks.language.answering import (
    answer_prompt,
    answer_prompts,
    generator_of,
    settings_from,
    with_settings,
)
from structure.language.generating import generate_bytes, replace_unprintable
from structure.language.model import ByteTransformer
from structure.language.text_generator import can_generate

log = logging.getLogger("labrig")

# These are for a text that goes on, and not for an encoder-decoder's answer.
DEFAULTS: dict[str, Any] = {"max_new_tokens": 200, "temperature": 0.8}


def continue_prompts(trained: LoadedModel, prompts: list[str], flags: Namespace) -> Iterator[dict[str, Any]]:
    """Generate a text for each prompt. With `--output` yield it in a dict, and otherwise print it."""
    settings = settings_from(flags)
    if not (prompts and all(prompts)):
        raise InputError("give a text to go on from, or name a loader with --data")
    if settings.get("max_new_tokens", 1) < 1 or not 0 <= settings.get("temperature", 0) < math.inf:
        raise InputError("--length must be at least 1, and --temperature at least 0")
    module: Any = trained.module
    if can_generate(module) and module.config.is_encoder_decoder:
        if module.main_input_name != "input_ids":
            raise InputError(
                f"the model takes `{module.main_input_name}`, not a text; name a loader with --data"
            )
        generator: Any = with_settings(generator_of(trained), settings)
        yield from answer_prompts(trained, generator, prompts, generator.tokenizer.encode, not flags.output)
        return
    generate = continue_with_tokens if can_generate(module) else continue_with_bytes
    for index, prompt in enumerate(prompts):
        continuation = generate(trained, prompt, settings, index)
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
        "a prompt needs a ByteTransformer, a model that is scored on TextWindows, or a language model of "
        "transformers; for any other, name a class of your own with the key `task`"
    )


@torch.no_grad()
def continue_with_bytes(trained: LoadedModel, prompt: str, settings: dict[str, Any], index: int) -> str:
    """Return the text of the bytes that a byte-level model generates after the prompt.

    `index` is the prompt's position among the prompts, and seeds the sampling.
    """
    context = byte_context(trained)
    if names := sorted(settings.keys() - DEFAULTS):
        raise InputError(
            f"--{names[0].replace('_', '-')} is only for the models of transformers; leave it out"
        )
    length, temperature = (DEFAULTS | settings).values()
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


def encode_prompt(tokenizer: Any, prompt: str) -> list[int]:
    """Return a prompt's tokens, without an end token that the tokenizer appends, since the text goes on."""
    tokens = list(tokenizer(prompt)["input_ids"])
    has_end = len(tokens) > 1 and tokens[-1] == getattr(tokenizer, "eos_token_id", None)
    return tokens[:-1] if has_end and not prompt.endswith(tokenizer.eos_token) else tokens


def continue_with_tokens(trained: LoadedModel, prompt: str, settings: dict[str, Any], index: int) -> str:
    """Return the text that a decoder of transformers adds to a prompt.

    `index` is the prompt's position among the prompts, and seeds the sampling.
    """
    generator = with_settings(generator_of(trained, **DEFAULTS), settings)
    return str(answer_prompt(trained, generator, encode_prompt(generator.tokenizer, prompt), "prompt", index))
