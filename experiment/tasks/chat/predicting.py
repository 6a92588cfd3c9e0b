"""Answering prompts with a trained chat model, from the command line and from Python."""

import os
from argparse import Namespace
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from concern.chat_templates import Messages
from concern.errors import InputError
from concern.seeding import preserving_generators
from data.chat.preparing import Preparer
from data.chat.reading import read_rows
from data.loading.loader import DataLoader
from experiment.distributed.devices import choose_device
from experiment.inference.loading import choose_loader
from experiment.inference.opening import ModelSource
from experiment.inference.trained import LoadedModel
from experiment.tasks.chat.prompts import Prompter, Prompts, chat_datasets
from experiment.tasks.language.answering import (
    answer_prompt,
    answer_prompts,
    generator_of,
    settings_from,
    with_settings,
)
from experiment.workflows.context import torch_settings
from structure.language.text_generator import Answer


class Chat:
    """A trained chat model, which answers as `labrig predict` does.

    Args:
        path: A run folder, or a checkpoint inside one.
        device: `auto`, `cpu`, `cuda` and so on.
    """

    def __init__(self, path: str | os.PathLike[str], device: str = "auto") -> None:
        """Load the model and its tokenizer."""
        with preserving_generators():
            self.trained = LoadedModel(ModelSource(os.fspath(Path(path).expanduser())), choose_device(device))
            with self.trained.config.in_working_directory():
                self.generator = generator_of(self.trained)
                self.module = self.trained.module
        self.prompter = Prompter.of_run(self.trained, self.generator.tokenizer)

    def answer(
        self,
        prompt: str | Messages,
        *,
        system: str | None = None,
        tools: Sequence[Any] | None = None,
        seed: int = 0,
        **settings: Any,
    ) -> Answer:
        """Return the answer to a user's text or to a list of messages. It has a `text` and an `is_cut`.

        Args:
            system: The system prompt, unless the messages have their own.
            tools: The schemas of the tools that the model may call.
            seed: Another number gives another sample, at a `temperature` above 0.
            settings: `max_new_tokens`, `temperature`, `top_p`, `top_k`, `repetition_penalty` or `num_beams`.
        """
        generator = with_settings(self.generator, settings)
        row = {"prompt": prompt if isinstance(prompt, str) else list(prompt), "tools": list(tools or ())}
        tokens, reference = self.prompter.ask(row, system)
        if reference is not None:
            raise InputError("the last message is the assistant's, so there is nothing to answer")
        with torch_settings(self.trained.config, None):
            return answer_prompt(self.trained, generator, tokens, "prompt", seed)


def answer_questions(trained: LoadedModel, prompts: list[str], flags: Namespace) -> Iterator[dict[str, Any]]:
    """Answer each prompt as a conversation of its own. With `--output` yield a dict, and otherwise print."""
    if not (prompts and all(prompts)):
        raise InputError("give a question with --prompt, or a file of rows or a loader's name with --data")
    with trained.config.in_working_directory():
        generator = with_settings(generator_of(trained), settings_from(flags))
        _ = trained.module  # A folder that the base is loaded from may be relative to the run's directory.
    prompter = Prompter.of_run(trained, generator.tokenizer)

    def encode(prompt: str) -> list[int]:
        return prompter.ask({"prompt": prompt}, flags.system)[0]

    yield from answer_prompts(trained, generator, prompts, encode, prints=not flags.output)


def open_prompts(trained: LoadedModel, name: str, flags: Namespace) -> DataLoader:
    """Return a loader of the prompt of every row, and make the model generate with the command's flags.

    `name` is a loader's, or the absolute path of a file.
    """
    if flags.prompt:
        raise InputError("give either --data or --prompt, not both")
    generator = with_settings(generator_of(trained), settings_from(flags))
    generator.batch_size = flags.batch_size or generator.batch_size
    trained.representer = generator
    if Path(name).is_absolute():
        dataset = prompts_of_file(trained, generator.tokenizer, name, flags.system)
    else:
        dataset = prompts_of_loader(trained, generator.tokenizer, name, flags.system)
    return DataLoader(dataset=dataset, batch_size=generator.batch_size, shuffle=False, drop_last=False)


def prompts_of_file(trained: LoadedModel, tokenizer: Any, file: str, system: str | None) -> Prompts:
    """Return the prompts of all rows of a file, which has the encoding of the default loader's."""
    encoding = next((call.arguments.get("encoding") for call in chat_datasets(trained)), None)
    return Prompts(read_rows(file, encoding=encoding or "utf-8"), Prompter.of_run(trained, tokenizer), system)


def prompts_of_loader(trained: LoadedModel, tokenizer: Any, name: str, system: str | None) -> Prompts:
    """Return the prompts of the rows that a loader takes from its source, none of them cut or packed."""
    datasets: list[Any] = chat_datasets(trained, name)
    loader: Any = choose_loader(trained.config, name)
    if datasets != [loader.arguments.get("dataset")]:  # A wrapper might take only some of the rows.
        raise InputError(f"the loader `{name}` does not read its conversations directly; give --data a file")
    arguments, has_pairs = datasets[0].arguments, datasets[0].component.has_pairs
    keys = arguments.keys() & {"source", "split", "encoding"}
    rows = read_rows(**{key: trained.build(arguments[key]) for key in keys})
    prompter = Prompter.of_run(trained, tokenizer, name)
    preparer = Preparer(tokenizer, has_pairs, 0, prompter.uses_template, {})
    is_wanted = partial(preparer.is_in_span, span=arguments["span"]) if "span" in arguments else None
    return Prompts(rows, prompter, system, is_wanted)
