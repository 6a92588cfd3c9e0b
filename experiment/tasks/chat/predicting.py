"""Answering prompts with a trained chat model, from the command line and from Python."""

import os
from argparse import Namespace
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from concern.chat_templates import Messages
from concern.errors import InputError
from concern.seeding import preserving_generators
from data.chat.reading import read_rows
from data.loading.loader import DataLoader
from experiment.distributed.devices import choose_device
from experiment.inference.opening import ModelSource
from experiment.inference.trained import LoadedModel
from experiment.tasks.chat.prompts import Prompter, Prompts, dataset_arguments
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

    `name` is a loader's, or the absolute path of a file, which has the encoding of the default loader's.
    """
    if flags.prompt:
        raise InputError("give either --data or --prompt, not both")
    generator = with_settings(generator_of(trained), settings_from(flags))
    generator.batch_size = flags.batch_size or generator.batch_size
    trained.representer = generator
    loader_name = None if Path(name).is_absolute() else name
    datasets = dataset_arguments(trained, loader_name)
    if loader_name and len(datasets) != 1:
        raise InputError(f"the loader `{name}` does not read one set of conversations; give --data a file")
    arguments = dict(datasets[0] if datasets else {}) | ({} if loader_name else {"source": name})
    keys = arguments.keys() & {"source", "split", "encoding"}
    rows = read_rows(**{key: trained.build(arguments[key]) for key in keys})
    dataset = Prompts(rows, Prompter.of_run(trained, generator.tokenizer, loader_name), flags.system)
    return DataLoader(dataset=dataset, batch_size=generator.batch_size, shuffle=False, drop_last=False)
