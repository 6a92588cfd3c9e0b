"""Prediction for a model whose experiment declares no task."""

from argparse import Namespace
from collections.abc import Iterator
from typing import Any

from concern.errors import InputError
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
        for record, _ in predict_words(trained, read_input, inputs):
            yield record


def predict_words(
    trained: LoadedModel, read_input: Any, words: list[str]
) -> Iterator[tuple[dict[str, Any], Any]]:
    """Yield `(record, output)` for each command-line input in `words`.

    The user's `read_input` turns the input into a sample, which is run as a batch of one. `output` is the
    output for that batch, and `record` is the dict to write as a line of JSON.
    """
    make_records = RecordMaker(trained)
    for index, word in enumerate(words):
        batch, output = trained.run_batch(trained.collate([read_input(word)]), index)
        (record,) = make_records(batch, output, 1)
        yield {"input": word, **record}, output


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
