"""The methods that make a class a component of each role."""

import logging
from collections.abc import Iterator, Mapping
from typing import Any, Protocol

Sample = dict[str, Any]


class ModelBuilder(Protocol):
    """A component that makes the model."""

    def build(self, device: Any) -> Any:
        """Return the model, on `device`."""


class Representer(Protocol):
    """A component that decodes predictions, such as a probability map into regions."""

    def represent(self, batch: Any, pred: Any) -> Any:
        """Turn the model's prediction into the output that people care about."""


class Measurer(Protocol):
    """A component that scores a model's outputs. It may also have these attributes:

    - `main_metric` names the score that `best` follows. By default that is the first of `gather_measure`.
    - `higher_is_better` is True or False for that score, or a dict of such values by the scores' names.
    - `returns_interested` says that a tuple of two from `validate_measure` is `(raw, interested)`, of which
      `interested` goes to the visualizer. By default only a subclass of DB's `Configurable` means that.
    """

    def validate_measure(self, batch: Any, output: Any) -> Any:
        """Return one batch's raw result, which may be any value that can be pickled."""

    def gather_measure(self, raws: list[Any], logger: logging.Logger) -> Mapping[str, Any]:
        """Turn the raw results of a whole set into floats or AverageMeters, by name."""


class Metric(Protocol):
    """A measurer of another kind: a metric or a collection from torchmetrics."""

    def update(self, output: Any, target: Any, /) -> None: ...

    def compute(self) -> Any: ...

    def reset(self) -> None: ...

    def modules(self) -> Iterator[Any]: ...


class Visualizer(Protocol):
    """A component that draws a batch with its outputs."""

    def visualize(self, batch: Any, output: Any, interested: Any) -> Mapping[str, Any]:
        """Return images or matplotlib figures by name. `interested` is the prediction, by default."""


class Plotter(Protocol):
    """A visualizer that needs no batch, such as one that draws samples of a generative model."""

    def plot(self, model: Any) -> Mapping[str, Any]:
        """Return images, matplotlib figures or text by name."""


class LearningRate(Protocol):
    """A schedule of the learning rate."""

    def get_learning_rate(self, epoch: int, step: int) -> float:
        """Return the rate for the update that follows `step` finished ones. Epochs count from 0."""


class Dataset(Protocol):
    """A dataset whose samples can be read by their indices."""

    def __len__(self) -> int: ...

    def __getitem__(self, index: int) -> Any: ...


class Stream(Protocol):
    """A dataset that can only be read in order."""

    def __iter__(self) -> Iterator[Any]: ...


class IndexSampler(Protocol):
    """A source of a dataset's indices, or of lists of them.

    Any stream has the same method, so this role cannot be told from a class and is not in ROLES.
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
        """Take the values of one row of metrics.jsonl."""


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
