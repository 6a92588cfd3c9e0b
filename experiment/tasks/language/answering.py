"""Letting a trained model of transformers answer one prompt at a time."""

import logging
from argparse import Namespace
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, get_type_hints

import pydantic

from concern.config.plan import calls_in
from concern.errors import InputError, suggest
from concern.seeding import preserving_generators, seed_globals
from concern.stdio import print_result
from experiment.inference.loading import choose_loader
from experiment.inference.preprocessors import find_preprocessors, published_preprocessors, tokenizer_among
from experiment.inference.pretrained import origin_of
from experiment.inference.trained import LoadedModel
from experiment.model.forward import autocast
from structure.language.generating import replace_unprintable
from structure.language.questions import Question
from structure.language.text_generator import Answer, TextGenerator, room_for

log = logging.getLogger("labrig")

# These are the settings of a TextGenerator that have a flag of the same name.
SETTINGS = ("max_new_tokens", "temperature", "top_p", "top_k", "repetition_penalty", "num_beams")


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


def generator_of(trained: LoadedModel, **defaults: Any) -> TextGenerator:
    """Return the experiment's TextGenerator, or if it has none, one with these settings."""
    trained.require_weights()
    if isinstance(trained.representer, TextGenerator):
        return trained.representer
    return TextGenerator(find_tokenizer(trained), **defaults)


def settings_from(flags: Namespace) -> dict[str, Any]:
    """Return the settings of generation that the command's flags give."""
    values = vars(flags) | {"max_new_tokens": flags.length}
    return {name: values[name] for name in SETTINGS if values[name] is not None}


def with_settings(generator: TextGenerator, settings: Mapping[str, Any]) -> TextGenerator:
    """Return a copy of the generator with these settings. Raise InputError for one that is not valid."""
    annotations = get_type_hints(TextGenerator, include_extras=True)
    changes: dict[str, Any] = {"top_p": None, "top_k": None} if settings.get("temperature") == 0 else {}
    for name, value in settings.items():
        if name not in SETTINGS:
            raise InputError(f"`{name}` is no setting of generation; {suggest(name, SETTINGS)}")
        try:
            changes[name] = pydantic.TypeAdapter(annotations[name]).validate_python(value)
        except pydantic.ValidationError as error:
            raise InputError(f"`{name}` is {value!r}: {error.errors()[0]['msg'].lower()}") from None
    return replace(generator, **changes)


def answer_prompt(
    trained: LoadedModel, generator: TextGenerator, tokens: Sequence[int], *position: int | str
) -> Answer:
    """Return what the model writes after a prompt. `position` seeds the sampling, with the run's seed."""
    module, length = trained.module, generator.max_new_tokens
    question = Question.from_tokens(tokens)
    room = room_for(module, question, length)
    if not tokens or room < 1:
        limit = f"1 to {len(tokens) + room - 1}" if tokens else "at least 1"
        raise InputError(f"the prompt has {len(tokens)} tokens, but the model takes {limit}")
    if room < length:
        log.warning(f"the model has room for only {room} more tokens")
    with preserving_generators(), autocast(trained.device, trained.config.settings.precision):
        seed_globals(trained.config.seed, *position, device=trained.device)
        return generator.generate(module, [question], length)[0]


def answer_prompts(
    trained: LoadedModel,
    generator: TextGenerator,
    prompts: list[str],
    encode: Callable[[str], list[int]],
    prints: bool,
) -> Iterator[dict[str, Any]]:
    """Print the answer to each of the command line's prompts if `prints` is true, and otherwise yield it."""
    for index, prompt in enumerate(prompts):
        answer = answer_prompt(trained, generator, encode(prompt), "prompt", index)
        if prints:
            print_result(replace_unprintable(str(answer)))
        else:
            yield {"prompt": prompt, "answer": answer.text, "is_cut": answer.is_cut}
        if answer.is_cut:
            log.warning("the answer was cut at the limit of its length, which --max-new-tokens sets")
