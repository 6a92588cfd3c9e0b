"""Prediction for a model whose experiment declares no task."""

import traceback
from argparse import Namespace
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from concern.errors import InputError
from concern.files import display_path
from experiment.config import ExperimentConfig
from experiment.inference.records import RecordMaker
from experiment.inference.trained import LoadedModel
from experiment.task import InputResult, Task, TrainedModel
from experiment.task_table import BUILT_IN_TASKS


class GeneralTask(Task):
    """The fallback task. The user's method `read_input(text)` turns each command-line input into a sample."""

    def predict(self, trained: TrainedModel, inputs: list[str], flags: Namespace) -> Iterator[InputResult]:
        assert isinstance(trained, LoadedModel)
        if not inputs:
            raise nothing_to_predict(trained.config)
        if not (read_input := trained.input_reader()):
            raise InputError(
                f"the model does not know how to read `{inputs[0]}`; name its task with the key `task` "
                f"({', '.join(BUILT_IN_TASKS)}, or your own), {loader_advice(trained.config)}, or give the "
                "model a method `read_input(text)` that returns a sample"
            )
        yield from predict_words(trained, read_input, inputs)


def predict_words(
    trained: LoadedModel,
    read_input: Callable[[str], Any],
    words: list[str],
    describe_output: Callable[[Any], dict[str, Any]] = lambda _: {},
) -> Iterator[InputResult]:
    """Yield a dict of results for each command-line input in `words`, or an InputError if it is unreadable.

    The user's `read_input` turns the input into a sample, which is run as a batch of one. `describe_output`
    gets the output for that batch, and returns further items for the dict, such as the predicted class.
    """
    make_records = RecordMaker(trained)
    for index, word in enumerate(words):
        try:
            sample = read_input(word)
        except Exception as error:  # Each library raises its own kind of error for an unreadable file.
            yield unreadable_input(word, error)
            continue
        batch, output = trained.run_batch(trained.collate([sample]), index)
        (record,) = make_records(batch, output, 1)
        yield {"input": word, **record, **describe_output(output)}


def unreadable_input(word: str, error: Exception) -> InputError:
    """Return the error to report for the input `word`, given the `error` that `read_input` raised for it.

    The cause may be a bug and no traceback is shown, so the message names the failing line of `read_input`.
    """
    if isinstance(error, InputError):
        return InputError(f"{word}: {error}")
    message = f"{word}: {type(error).__name__}: {str(error).strip()}"
    frames = traceback.extract_tb(error.__traceback__)[1:]  # The first frame is the caller of `read_input`.
    if frames:
        message += f" ({display_path(Path(frames[0].filename))}:{frames[0].lineno})"
    return InputError(message)


def nothing_to_predict(config: ExperimentConfig) -> InputError:
    return InputError(f"there is nothing to predict from; {loader_advice(config)}")


def loader_advice(config: ExperimentConfig) -> str:
    """Return the advice to predict with `--data`, with the names of the experiment's loaders."""
    names = dict.fromkeys(
        [*config.settings.evaluation.data_loaders, *config.settings.validation.data_loaders]
    )
    if not names:
        return "add a loader to `evaluation`, for --data"
    return f"name a loader with --data ({', '.join(names)})"
