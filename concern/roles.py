"""The methods that make a class a component of each role."""

import logging
from collections.abc import Iterator, Mapping
from typing import Any, Protocol

Sample = dict[str, Any]


class ModelBuilder(Protocol):
    def build(self, device: Any) -> Any:
        """Return the model, on `device`."""


class Representer(Protocol):
    def represent(self, batch: Any, pred: Any) -> Any:
        """Turn the model's prediction into the output that people care about."""


class Measurer(Protocol):
    def validate_measure(self, batch: Any, output: Any) -> Any:
        """Return one batch's raw result, or the tuple `(raw, interested)`."""

    def gather_measure(self, raws: list[Any], logger: logging.Logger) -> Mapping[str, Any]:
        """Turn the raw results of a whole set into floats or AverageMeters, by name."""


class Metric(Protocol):
    """A measurer of another kind: a metric or a collection from torchmetrics."""

    def update(self, output: Any, target: Any, /) -> None: ...

    def compute(self) -> Any: ...

    def reset(self) -> None: ...

    def modules(self) -> Iterator[Any]: ...


class Visualizer(Protocol):
    def visualize(self, batch: Any, output: Any, interested: Any) -> Mapping[str, Any]:
        """Return images or matplotlib figures, by name."""


class Plotter(Protocol):
    def plot(self, model: Any) -> Mapping[str, Any]:
        """A visualizer's other method: images, figures or text that need only the model."""


class LearningRate(Protocol):
    def get_learning_rate(self, epoch: int, step: int) -> float:
        """The rate for the update that follows `step` finished ones. Epochs count from 0."""


class Dataset(Protocol):
    def __len__(self) -> int: ...

    def __getitem__(self, index: int) -> Any: ...


class Stream(Protocol):
    """A dataset that can only be read in order."""

    def __iter__(self) -> Iterator[Any]: ...


class IndexSampler(Protocol):
    """Gives a dataset's indices, or lists of them. Any stream has this method too, so it is not in ROLES."""

    def __iter__(self) -> Iterator[Any]: ...


class Process(Protocol):
    def __call__(self, sample: Sample) -> Sample: ...


class DeviceProcess(Protocol):
    def __call__(self, batch: Any, /) -> Any:
        """Take a whole training batch on the device, and return it changed."""


class Collator(Protocol):
    def __call__(self, samples: list[Any], /) -> Any: ...


class Writer(Protocol):
    def write_scalars(self, split: str, step: int, values: Mapping[str, float]) -> None:
        """Take the values of one row of metrics.jsonl."""


class Stateful(Protocol):
    """Anything that is saved in checkpoints."""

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
