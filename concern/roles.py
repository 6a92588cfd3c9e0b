"""The protocols for each role of component (dataset, measurer, writer…): the methods that it needs."""

import logging
from collections.abc import Iterator, Mapping
from typing import Any, Protocol

Sample = dict[str, Any]


class ModelBuilder(Protocol):
    """A component that makes the model."""

    def build(self, device: Any) -> Any:
        """Return the model, on `device`."""


class Representer(Protocol):
    """A component that decodes predictions, such as a probability map into regions.

    It may also have these methods:

    - `run_model(model, batch, *, seed, limit=None)` returns the prediction in place of the model's `forward`,
      as generating text does. `limit` is given if only that many samples are shown, and none is scored.
    - `output_and_target(output)` returns the two arguments of a torchmetrics metric.
    - `generation_settings(module)` returns entries for the generation config of an exported folder.
    """

    def represent(self, batch: Any, pred: Any) -> Any:
        """Convert the model's raw prediction for a batch into the final output, such as boxes or labels."""


class Measurer(Protocol):
    """A component that scores a model's outputs. It may also have these attributes:

    - `main_metric` names the score that selects the `best` checkpoint. By default it is the first score that
      `gather_measure` returns.
    - `higher_is_better` is True or False for that score, or a dict of such values by the scores' names.
    - `returns_interested` says that a pair returned by `validate_measure` is `(raw, interested)`, where
      `interested` is extra data for the visualizer. It defaults to True only for a subclass of
      `Configurable`, the base class from DB (the DBNet authors' project).
    """

    def validate_measure(self, batch: Any, output: Any) -> Any:
        """Measure one batch, and return any picklable result, which `gather_measure` later receives."""

    def gather_measure(self, raws: list[Any], logger: logging.Logger) -> Mapping[str, Any]:
        """Combine the `validate_measure` results of all batches into named floats or AverageMeters."""


class Metric(Protocol):
    """A torchmetrics Metric or MetricCollection, which can be used instead of a Measurer."""

    def update(self, output: Any, target: Any, /) -> None: ...

    def compute(self) -> Any: ...

    def reset(self) -> None: ...

    def modules(self) -> Iterator[Any]: ...


class Visualizer(Protocol):
    """A component that draws a batch with its outputs."""

    def visualize(self, batch: Any, output: Any, interested: Any) -> Mapping[str, Any]:
        """Return images or matplotlib figures of a batch and its output, by name.

        `interested` is the model's raw prediction, unless the measurer returns other data for the visualizer.
        """


class Plotter(Protocol):
    """A visualizer that needs no batch, such as one that draws samples of a generative model."""

    def plot(self, model: Any) -> Mapping[str, Any]:
        """Return images, matplotlib figures or text by name."""


class LearningRate(Protocol):
    """A schedule of the learning rate."""

    def get_learning_rate(self, epoch: int, step: int) -> float:
        """Return the learning rate for the next update, after `step` updates. Epochs count from 0."""


class Dataset(Protocol):
    """A dataset whose samples can be read by their indices."""

    def __len__(self) -> int: ...

    def __getitem__(self, index: int) -> Any: ...


class Stream(Protocol):
    """An iterable dataset, whose samples can only be read in order."""

    def __iter__(self) -> Iterator[Any]: ...


class IndexSampler(Protocol):
    """A source of a dataset's indices, or of lists of them.

    An iterable dataset has the same method, so a class's methods do not identify it as a sampler. That is why
    this role is not in ROLES.
    """

    def __iter__(self) -> Iterator[Any]: ...


class Process(Protocol):
    """A data process, which transforms one sample."""

    def __call__(self, sample: Sample) -> Sample: ...


class DeviceProcess(Protocol):
    """A transform of whole training batches, after they have been moved to the device."""

    def __call__(self, batch: Any, /) -> Any:
        """Take a whole training batch on the device, and return it changed."""


class Collator(Protocol):
    """A function that joins samples into a batch."""

    def __call__(self, samples: list[Any], /) -> Any: ...


class Writer(Protocol):
    """A destination for logged values, such as TensorBoard."""

    def write_scalars(self, split: str, step: int, values: Mapping[str, float]) -> None:
        """Record one row of metrics.jsonl. `split` names the row's source, such as `train`."""


class Stateful(Protocol):
    """An object whose state is saved in checkpoints."""

    def state_dict(self) -> Any: ...

    def load_state_dict(self, state: Any, /) -> None: ...


ROLES: dict[str, type] = {
    "builder": ModelBuilder,
    "representer": Representer,
    "measurer": Measurer,
    "visualizer": Visualizer,
    "learning_rate": LearningRate,
    "dataset": Dataset,
    "writer": Writer,
    "process": Process,
    "collator": Collator,
    "device_process": DeviceProcess,
}
