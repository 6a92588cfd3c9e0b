"""From a batch's output to a record for each sample, and from records to a JSON Lines file."""

import json
import logging
import math
import shutil
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path, PurePath
from typing import Any

import numpy as np
import torch
from torch import Tensor

from concern.errors import InputError
from concern.files import PARTIAL_SUFFIX, UniqueNames, make_folder, shown
from experiment.inference.json_lines import check_name, failing_to_write, writing_lines
from experiment.inference.nested import Place, fields_of, name_of
from experiment.inference.trained import Trained
from structure.joined import users_module

log = logging.getLogger("labrig")

Record = dict[str, Any]
Write = Callable[[Record], None]

MOST_INLINE = 4096  # numbers of one array; more would be slow to write and to read as text
IDENTIFIERS = ("filename", "id")
OWN_WAY = "or give the representer or the model a method `records(batch, output)`"


class Recorder:
    """Tells what each sample of a batch got."""

    def __init__(self, trained: Trained) -> None:
        # The model's own method knows the model's prediction, but not what a representer makes of it.
        self.own = getattr(trained.representer or users_module(trained.model), "records", None)
        self.lists_of_parts: dict[Place, bool] = {}
        self.counts: set[int] = set()  # the sizes of the batches that were cut here

    def __call__(self, batch: Any, output: Any, count: int) -> list[Record]:
        if self.own:
            records = list(self.own(batch, output))
            if len(records) != count or not all(isinstance(one, Mapping) for one in records):
                raise InputError(f"`records` must give a dict for each of the batch's {count} samples")
        else:
            self.counts.add(count)
            records = [{"output": one} for one in self.split(output, count, ())]
        for key in reversed(IDENTIFIERS):
            values = batch.get(key) if isinstance(batch, Mapping) else None
            if length_of(values) == count:
                records = [{key: value, **one} for value, one in zip(values, records, strict=True)]  # type: ignore[arg-type]
        return [plain(one) for one in records]

    def split(self, value: Any, count: int, place: Place) -> list[Any]:
        """Dicts and tuples hold parts. An array or a list has a row for each sample."""
        if value is None:
            return [None] * count
        if (fields := fields_of(value)) is not None:
            columns = {key: self.split(part, count, (*place, key)) for key, part in fields.items()}
            return [{key: column[row] for key, column in columns.items()} for row in range(count)]
        if isinstance(value, tuple) or (isinstance(value, list) and self.holds_parts(value, count, place)):
            parts = [self.split(part, count, (*place, index)) for index, part in enumerate(value)]
            return [[part[row] for part in parts] for row in range(count)]
        if length_of(value) == count:
            return list(plain(value))
        if count == 1:  # as after `squeeze()`
            return [value]
        form = (
            f"the shape {tuple(value.shape)}"
            if hasattr(value, "shape")
            else f"the type {type(value).__name__}"
        )
        raise InputError(
            f"`{name_of(place, 'output')}` has {form}, with no row for each of {count} samples; "
            f"put the samples first, {OWN_WAY}"
        )

    def holds_parts(self, items: list[Any], count: int, place: Place) -> bool:
        """A list may also hold whole batches, as of several heads. Then its length is not the batch's."""
        could_be = bool(items) and all(isinstance(one, Tensor) and length_of(one) == count for one in items)
        if not (could_be and len(items) == count):
            self.lists_of_parts[place] = could_be
        elif count > 1 and place not in self.lists_of_parts:
            raise InputError(
                f"`{name_of(place, 'output')}` lists {count} tensors of {count} rows, so either could be the "
                f"samples; choose another --batch-size, {OWN_WAY}"
            )
        return self.lists_of_parts.get(place, False)


def length_of(value: Any) -> int | None:
    is_array = isinstance(value, Tensor | np.ndarray) and value.ndim > 0
    return len(value) if is_array or isinstance(value, list | tuple) else None


def plain(value: Any) -> Any:
    """Python's own values and NumPy's arrays, which any process can be sent."""
    if isinstance(value, Tensor):
        tensor = value.detach().cpu().to_dense()
        value = (tensor.float() if tensor.dtype == torch.bfloat16 else tensor).numpy()
    if isinstance(value, np.ndarray | np.generic):
        if value.dtype.kind == "c":
            return np.stack([value.real, value.imag], -1)
        return value if value.ndim and value.dtype.kind in "biuf" else plain(value.tolist())
    if (fields := fields_of(value)) is not None:
        return {str(key): plain(part) for key, part in fields.items()}
    if isinstance(value, list | tuple):
        return [plain(part) for part in value]
    if isinstance(value, PurePath):
        return str(value)
    if value is None or isinstance(value, str | int | float):
        return value
    raise InputError(f"the output holds a {type(value).__name__}, which JSON cannot; convert it, {OWN_WAY}")


class Encoder:
    """Makes lines of JSON. Large arrays become `.npy` files in `folder`, which the lines call `shown_as`."""

    def __init__(self, folder: Path | None = None, shown_as: str = "") -> None:
        self.folder, self.shown_as = folder, shown_as
        self.count = 0
        self.has_warned = False

    def line(self, record: Record) -> str:
        self.names = UniqueNames()
        text = json.dumps(self.encode(plain(record), ()), ensure_ascii=False)
        self.count += 1
        return text + "\n"

    def encode(self, value: Any, place: Place) -> Any:
        if isinstance(value, np.ndarray):
            if self.folder and value.size > MOST_INLINE:
                name = self.names(f"{self.count}_{name_of(place, 'output')}", ".npy")
                np.save(make_folder(self.folder, "--output") / name, value)
                return {"npy": f"{self.shown_as}/{name}", "shape": value.shape, "dtype": value.dtype.name}
            return value.tolist() if np.isfinite(value).all() else self.encode(value.tolist(), place)
        if isinstance(value, dict):
            return {key: self.encode(part, (*place, key)) for key, part in value.items()}
        if isinstance(value, list):
            return [self.encode(part, (*place, index)) for index, part in enumerate(value)]
        if isinstance(value, float) and not math.isfinite(value):
            if not self.has_warned:
                log.warning(f"sample {self.count} has the value {value}; JSON has no such, so all are null")
            self.has_warned = True
            return None
        return value


def arrays_folder(file: Path) -> Path:
    return file.with_name(f"{file.stem}_arrays")


@contextmanager
def writing_records(file: Path | None) -> Iterator[Write]:
    """To standard output, or to a file. An earlier file and its arrays are replaced only on success."""
    if file is None:
        encoder = Encoder()
        yield lambda record: print(encoder.line(record), end="")
        return
    check_name(file)
    arrays = arrays_folder(file)
    if arrays.exists() and not (arrays.is_dir() and all(map(is_saved_array, arrays.iterdir()))):
        raise InputError(f"{shown(arrays)} holds other files, and would be replaced; choose another --output")
    partial = make_folder(file.parent, "--output") / f".{arrays.name}{PARTIAL_SUFFIX}"
    shutil.rmtree(partial, ignore_errors=True)
    encoder = Encoder(partial, arrays.name)

    def write(record: Record) -> None:
        with failing_to_write(file):
            write_line(encoder.line(record))

    def replace_arrays() -> None:
        if arrays.exists():
            file.unlink(missing_ok=True)  # a kill must not leave old lines beside new arrays
            shutil.rmtree(arrays)
        if partial.exists():
            partial.rename(arrays)

    try:
        with writing_lines(file, replace_arrays) as write_line:
            yield write
    finally:
        shutil.rmtree(partial, ignore_errors=True)


def is_saved_array(file: Path) -> bool:
    return file.suffix == ".npy" and file.name.partition("_")[0].isdecimal()
