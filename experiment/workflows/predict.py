"""Writing a trained model's output for each sample of a loader, or for inputs that it reads itself."""

from collections.abc import Iterator
from contextlib import closing, contextmanager, nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any

from concern.config.resolve import absolute
from concern.errors import InputError
from concern.files import shown
from data.loading.loader import DataLoader, is_stream
from experiment.config import ExperimentConfig
from experiment.distributed.devices import choose_device
from experiment.distributed.joining import join_group
from experiment.inference.records import Recorder, Write, arrays_folder, writing_records
from experiment.inference.request import Request
from experiment.inference.trained import Trained, find_trained
from experiment.run.console import progress_bar
from experiment.workflows.context import locating_errors, torch_settings


def predict_loader(
    config: ExperimentConfig,
    weights: Path,
    name: str,
    file: Path,
    device_name: str = "auto",
    batch_size: int | None = None,
    num_workers: int | None = None,
    onnx: Any = None,
) -> None:
    """The processes take whole batches in turn, and the main one writes each round's records in order."""
    with locating_errors(config), join_group(device_name) as (group, device), torch_settings(config, None):
        trained = Trained(config, weights, device, onnx)
        trained.loader_plan(name)  # a wrong name is told before anything is built
        with writing_records(file) if group.is_main else nullcontext(print) as write:
            with group.main_process_first():
                loader, records_of = trained.loader(name), Recorder(trained)
            if group.size > 1 and loader.splits_by_rank:
                raise InputError(
                    f"{type(loader.dataset).__name__} splits itself among processes, so its samples would "
                    "have no one order; use -g 1"
                )
            workers = loader.num_workers if num_workers is None else num_workers
            loader = replace(loader, batch_size=batch_size or loader.batch_size, num_workers=workers)
            written = 0
            with (
                closing(loader.feed(config.seed, False, trained.device.type == "cuda", None, group)) as feed,
                closing(feed.first_epoch_sharded(group.share)) as batches,
                progress_bar(feed.samples, name, "sample") as bar,
            ):
                for turn, batch in enumerate(batches):
                    index = turn * group.size + group.rank
                    own = records_of(*trained.run(batch.content, index), len(batch.samples)) if batch else []
                    for record in (one for records in group.gather(own) for one in records):
                        write({"index": written, **record})
                        written += 1
                        bar.update()
            if group.is_main:
                try_another_size(trained, loader, records_of)
        if group.is_main:
            arrays = arrays_folder(file)
            beside = f", and their large arrays to {shown(arrays)}" if arrays.exists() else ""
            print(f"Wrote the outputs of {written} samples to {shown(file)}{beside}")


def try_another_size(trained: Trained, loader: DataLoader, records_of: Recorder) -> None:
    """If all batches had one size, a part that is not per sample may have had as many rows by chance."""
    sizes = records_of.counts - {1}
    if len(sizes) != 1 or is_stream(type(loader.dataset)):  # a stream may not start again
        return
    other = replace(loader, batch_size=3 if sizes == {2} else min(sizes) - 1, num_workers=0)
    try:
        with closing(other.feed(trained.config.seed, False)) as feed, closing(feed.first_epoch()) as batches:
            batch = next(batches)
            result = trained.run(batch.content)
    except Exception:  # the model need not take any other size
        return
    records_of(*result, len(batch.samples))


@contextmanager
def predicting(request: Request) -> Iterator[tuple[Trained, Write]]:
    """For a task's natural inputs: the model, and what writes a record to `--output` or prints it."""
    config, weights = find_trained(request)
    output = request.arguments.output
    with (
        locating_errors(config),
        torch_settings(config, None),
        writing_records(absolute(output) if output else None) as write,
    ):
        yield Trained(config, weights, choose_device(request.arguments.device)), write


def predict_inputs(request: Request) -> None:
    """For a representer or a model that has `read_input(text)`, which makes a sample of a typed word."""
    with predicting(request) as (trained, write):
        if not (request.inputs and (read_input := trained.part("read_input"))):
            raise nothing_to_predict(trained.config, request.inputs)
        collate, records_of = trained.collate(), Recorder(trained)
        for index, text in enumerate(request.inputs):
            (record,) = records_of(*trained.run(collate([read_input(text)]), index), 1)
            write({"input": text, **record})


def nothing_to_predict(config: ExperimentConfig, inputs: list[str]) -> InputError:
    sections = config.settings.evaluation.data_loaders, config.settings.validation.data_loaders
    names = ", ".join(dict.fromkeys(name for loaders in sections for name in loaders))
    fix = f"name a loader with --data ({names})" if names else "add a loader to `evaluation`, for --data"
    if not inputs:
        return InputError(f"there is nothing to predict from; {fix}")
    return InputError(
        f"the model does not know how to read `{inputs[0]}`; {fix}, or give the model a method "
        "`read_input(text)` that returns a sample"
    )
