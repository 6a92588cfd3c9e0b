"""An ordinary module joined to its loss, which together make a model."""

import logging
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from concern.errors import InputError, UndeclaredError
from concern.nested import map_leaves
from concern.restoring import dry_running
from concern.seeding import seed_globals
from concern.shards import is_sharded
from concern.tensors import is_sequence_without_tensors, to_device
from structure.label_observer import LabelObserver
from structure.label_trace import CROSS_ENTROPIES, is_integer_tensor
from structure.label_use import NO_TARGET, DeclaredLabelUse, LabelUse, Pairing

log = logging.getLogger("labrig")

LOSS_PREFIX = "_loss."


class Joined(nn.Module):
    """A user's module and the builder's `loss`, if there is one, as a model with `forward(batch, training)`.

    Parameters and the state dict keep the names that they have in the user's module, so that a checkpoint
    loads straight into that module.
    """

    def __init__(
        self, module: nn.Module, loss: Callable[..., Any] | None, declared: DeclaredLabelUse
    ) -> None:
        super().__init__()
        self.module = module
        self._loss = loss
        self.declared = declared
        self.label_uses: dict[tuple[int, bool], LabelUse] = {}  # for each kind of labels
        self.printed_notes: set[str] = set()
        # The buffers of torch's losses are arguments, such as class weights. So the file decides them.
        self.loss_arguments: list[str] = []
        if isinstance(loss, nn.Module) and is_torch_loss(type(loss)):
            for name, buffer in list(loss.named_buffers(recurse=False)):
                floats = buffer if buffer.is_floating_point() else buffer.float()
                loss.register_buffer(name, floats, persistent=False)
                self.loss_arguments.append(LOSS_PREFIX + name)

    @property
    def parts(self) -> list[Any]:
        """The user's module, and the builder's loss if there is one."""
        return [self.module] if self._loss is None else [self.module, self._loss]

    def labels_of(self, batch: Any) -> Any:
        """Return the labels that the loss gets for this batch, or None if the batch has none."""
        raise NotImplementedError

    def forward_with_labels(self, batch: Any, labels: Tensor) -> tuple[Any, Any]:
        """Return the loss and the prediction for a batch whose labels are replaced. The loss may be None."""
        raise NotImplementedError

    def count_targets(self, batch: Any) -> Any:
        """Return what `loss_count` does, for a module and a loss that have no such method themselves."""
        raise NotImplementedError

    def loss_count(self, batch: Any) -> Any:
        """Return the number of items that the loss is a mean over, or None if those are the samples."""
        for part in (self._loss, self.module):
            if count := getattr(part, "loss_count", None):
                return count(batch)
        return self.count_targets(batch)

    def prepare_count(self, batch: Any) -> LabelUse | None:
        """Return the use of the labels by which `loss_count` counts such a batch, or None if it needs none.

        The first call may run the model, to observe that use.
        """
        return None

    def require_count(self, batch: Any) -> None:
        """Raise UndeclaredError if batches like this one cannot be counted. That may run the model."""
        if use := self.prepare_count(batch):
            self.require_pairing(use)

    @property
    def has_torch_cross_entropy(self) -> bool:
        """Whether the builder's `loss` is torch's cross-entropy, which takes the classes on axis 1."""
        return self._loss in CROSS_ENTROPIES or type(self._loss) in (nn.CrossEntropyLoss, nn.NLLLoss)

    def pairing(self, batch: Any, has_representer: bool) -> Pairing | None:
        """Return how a metric must pair the output with the batch's labels, or None for "as they are".

        The first call may run the model. Raise UndeclaredError if the model's own loss cannot be made out.
        """
        labels, shift = self.labels_of(batch), self.declared.label_shift
        if not isinstance(labels, Tensor) or labels.ndim < 2:
            return None
        # With the builder's `loss`, it is a representer's job to fit the output to the labels.
        is_as_given = self._loss and (has_representer or self.has_torch_cross_entropy)
        if is_as_given or labels.ndim != 2 or not is_integer_tensor(labels):
            return Pairing(shift, shift) if shift else None
        use = self.label_use(batch, labels)
        if not use.is_pairing_known and self._loss:
            self.note_once("the metrics pair outputs and labels as they are; `label_shift` can shift them")
        else:
            self.require_pairing(use)
        return use.pairing

    def require_pairing(self, use: LabelUse) -> None:
        """Raise UndeclaredError if it is not known which outputs the loss pairs with which labels."""
        if not use.is_pairing_known:
            raise UndeclaredError(
                f"labrig cannot observe how the loss of {type(self.module).__name__} pairs its outputs with "
                "the labels. Set `structure.builder.label_shift` to 1 if each position predicts the next "
                "label, and otherwise to 0. If the loss is a mean over samples, set `loss_over: samples` too"
            )

    def label_use(self, batch: Any, labels: Tensor) -> LabelUse:
        """Return how the loss uses integer labels like these: as declared, or else as observed once."""
        # Loaders may differ in the shape of their labels, or in having them shifted already.
        kind = labels.ndim, isinstance(batch, Mapping) and "shift_labels" in batch
        if kind not in self.label_uses:
            declared, use = self.declared, LabelUse(is_pairing_known=False)
            if declared.label_shift is None or declared.loss_over is None:
                try:
                    use = self.observe_label_use(batch)
                except Exception:
                    # Only scoring observes the builder's loss, which need not accept a validation's labels.
                    if self._loss is None:
                        raise
                if description := use.description():
                    log.info(f"in a dry run, the loss of {type(self.module).__name__} {description}")
            self.label_uses[kind] = with_declarations(use, declared, labels)
        return self.label_uses[kind]

    def observe_label_use(self, batch: Any) -> LabelUse:
        """Run the model on a batch, without changing either, and return how its loss uses the labels."""
        if torch.is_grad_enabled() and any(map(is_sharded, self.parameters())):
            # Within a training step, the other processes would not send their shards.
            raise UndeclaredError(
                "a batch has labels of another kind than the first, which labrig cannot observe in a sharded "
                "model; set `label_shift` and `loss_over` of `structure.builder`"
            )
        device = next(self.parameters(), torch.empty(0)).device
        batch = to_device(batch, device)
        labels = self.labels_of(batch)

        def run(made_up_labels: Tensor) -> tuple[Any, Any]:
            seed_globals("labels", device=device)  # Any noise must be the same in every pass.
            copies = len(made_up_labels) // len(labels) if labels.ndim else 1
            return self.forward_with_labels(repeated(batch, copies), made_up_labels)

        with dry_running(self.parts, device):
            # In eval mode, single layers drop nothing and exchange no statistics. The other modules keep
            # their mode, since a model may give its loss only in training.
            for module in self.modules():
                if next(module.children(), None) is None:
                    module.training = False
            observer = LabelObserver(run, labels, self.declared)
            if observer.first_pass.logits is None:  # A fused loss may spare them in training.
                for module in self.module.modules():
                    module.training = False
                observer = LabelObserver(run, labels, self.declared)
            return observer.label_use()

    def note_once(self, message: str) -> None:
        """Log a default that is in use, unless that has been done. A compiled graph cannot hold logging."""
        if not torch.compiler.is_compiling() and message not in self.printed_notes:
            self.printed_notes.add(message)
            log.info(message)

    def named_parameters(self, *args: Any, **kwargs: Any) -> Iterator[tuple[str, nn.Parameter]]:
        """Yield the parameters, under the names that the user's module gives them."""
        for name, parameter in super().named_parameters(*args, **kwargs):
            yield name.removeprefix("module."), parameter

    def state_dict(self, *args: Any, **kwargs: Any) -> Any:
        """Return the state dict of the user's module, with that of the loss added under LOSS_PREFIX."""
        state = self.module.state_dict(*args, **kwargs)
        if isinstance(self._loss, nn.Module):
            state.update(self._loss.state_dict(prefix=LOSS_PREFIX))
        return state

    def translate_weights(self, weights: dict[str, Any]) -> dict[str, Any]:
        """Return saved weights in the form that this model loads.

        Buffers of the loss that the file lacks keep the values that they were built with, and the arguments
        of a torch loss are never loaded.
        """
        if not isinstance(self._loss, nn.Module):
            return weights
        buffers = dict(self._loss.named_buffers(LOSS_PREFIX.rstrip(".")))
        built_buffers = {key: value for key, value in self.state_dict().items() if key in buffers}
        return built_buffers | {
            key: value for key, value in weights.items() if key not in self.loss_arguments
        }

    def load_state_dict(
        self, state_dict: Mapping[str, Any], strict: bool = True, assign: bool = False
    ) -> Any:
        """Load what `state_dict` returned, or a state dict of the user's module alone."""
        state = {
            key if key.startswith(LOSS_PREFIX) else f"module.{key}": value
            for key, value in state_dict.items()
        }
        return super().load_state_dict(state, strict, assign)


class Supervised(Joined):
    """A model for `(input, target)` batches, whose loss is `loss(module(input), target)`."""

    _loss: Callable[..., Any]

    def forward(self, batch: Any, training: bool = True) -> Any:
        """Return `(loss, pred)` in training, and otherwise the prediction, which needs no target."""
        if not training and isinstance(batch, Tensor):
            return self.module(batch)
        if not (is_pair(batch) or (not training and isinstance(batch, list | tuple) and len(batch) == 1)):
            raise InputError(
                "with the builder's `loss`, each sample must be a pair: (input, target). For dict samples, "
                "set `call: keywords`; to call your own module on an input, use a result's `module`"
            )
        pred = self.module(batch[0])
        return (self._loss(pred, batch[1]), pred) if training else pred

    def labels_of(self, batch: Any) -> Any:
        return batch[1] if is_pair(batch) else None

    def forward_with_labels(self, batch: Any, labels: Tensor) -> tuple[Any, Any]:
        pred = self.module(batch[0])
        return self._loss(pred, labels), pred

    def count_targets(self, batch: Any) -> Any:
        return cross_entropy_count(self._loss, self.labels_of(batch))


def with_declarations(use: LabelUse, declared: DeclaredLabelUse, labels: Tensor) -> LabelUse:
    """Return the observed use of the labels, in which the builder's keys fill gaps and have the last word."""
    shift = declared.label_shift
    if shift is not None and use.pairing is None:
        # Without a shift, nothing says that the output's second axis holds positions.
        pairing = Pairing(shift, shift) if shift and labels.ndim > 1 else None
        use = replace(use, pairing=pairing, is_pairing_known=True)
    if declared.ignore_index is not None:
        use = replace(use, ignored_values=(declared.ignore_index,))
    return replace(use, loss_over=declared.loss_over or use.loss_over)


def repeated(batch: Any, copies: int) -> Any:
    """Return a batch with new tensors, which holds all samples of `batch` this many times."""

    def repeat(path: Any, value: Any) -> Any:
        if isinstance(value, Tensor):
            return torch.cat([value] * copies) if copies > 1 and value.ndim else value.clone()
        return value * copies if isinstance(value, list) else value

    return map_leaves(batch, repeat, is_sequence_without_tensors)


def is_pair(batch: Any) -> bool:
    """Return whether the batch has the form `(input, target)`."""
    return isinstance(batch, list | tuple) and len(batch) == 2


def users_module(model: nn.Module) -> nn.Module:
    """Return the module that the user gave to the builder, without what the builder joined to it."""
    return model.module if isinstance(model, Joined) else model


def is_torch_loss(component: Any) -> bool:
    """Return whether the component is one of the loss classes of `torch.nn`, and no subclass of a user's."""
    return getattr(component, "__module__", None) == nn.MSELoss.__module__


def cross_entropy_count(loss: Any, target: Any) -> Any:
    """Return the number that torch's cross-entropy divides by for this target, or None for any other loss."""
    if not isinstance(target, Tensor) or target.is_floating_point():
        return None
    if loss in CROSS_ENTROPIES:
        return (target != NO_TARGET).sum()
    if type(loss) not in (nn.CrossEntropyLoss, nn.NLLLoss) or loss.reduction != "mean":
        return None
    counted = target[target != loss.ignore_index]
    return len(counted) if loss.weight is None else loss.weight.to(target.device)[counted.long()].sum()
