"""Supervised fine-tuning, in which a model learns to predict the assistant's tokens."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, ClassVar

from torch import Tensor, nn

from concern.errors import InputError
from structure.chat.layouts import Batch
from structure.chat.observing import observe_scorer
from structure.chat.scorer import TokenScorer
from structure.joined import Joined
from structure.label_use import NO_TARGET, DeclaredLabelUse


class ChatModel(Joined):
    """A causal language model whose loss is the mean cross-entropy of a packed batch's learnt tokens.

    Args:
        prefers_rows: Whether even a CPU computes attention over whole packed rows.
    """

    dataset_name: ClassVar = "Conversations"
    batch_keys: ClassVar[tuple[str, ...]] = ("input_ids", "position_ids", "learnt", "targets")

    def __init__(self, module: nn.Module, prefers_rows: bool) -> None:
        super().__init__(module, None, DeclaredLabelUse())
        self.prefers_rows = prefers_rows
        self.is_compiled = False
        self.scorer: TokenScorer | None = None

    @property
    def parts(self) -> list[Any]:
        """The model itself, since the loss and its count are its own."""
        return [self]

    def forward(self, batch: Batch, training: bool = True) -> Any:
        """Return `(loss, None, metrics)`. There is no prediction, since a representer generates text."""
        if not training:
            return None
        self.prepare_count(batch)
        return self.loss_of(batch)

    def loss_of(self, batch: Batch) -> tuple[Any, None, dict[str, Tensor]]:
        """Return `(loss, None, metrics)` for a batch. A model with routers may add their balancing loss."""
        scores, router_loss = self.score(self.module, batch)
        loss = -scores.sum() / (batch["targets"] != NO_TARGET).sum().clamp(min=1)
        if router_loss is None or not self.training:
            return loss, None, {}
        config: Any = self.module.config
        terms = {
            "token_loss": loss,
            "router_loss": config.get_text_config().router_aux_loss_coef * router_loss,
        }
        return terms, None, {}

    def score(self, module: Any, batch: Batch) -> tuple[Tensor, Tensor | None]:
        """Return the log-probability that `module` gives each target, and any routers' balancing loss."""
        assert self.scorer
        # A compiled step needs whole rows, since those have the same shape in every batch.
        scorer = (
            replace(self.scorer, prefers_rows=True) if self.is_compiled and self.training else self.scorer
        )
        return scorer(module, batch)

    def loss_count(self, batch: Batch) -> Any:
        """Return the number of tokens that the batch's loss is a mean over."""
        self.require_keys(batch)
        return (batch["targets"] != NO_TARGET).sum()

    def before_first_step(self, batch: Batch, is_compiled: bool) -> None:
        """Prepare for training. A sharded, compiled or captured step could not make the dry run itself."""
        self.is_compiled = is_compiled
        self.prepare_count(batch)

    def prepare_count(self, batch: Batch) -> None:
        """Observe how the model can be run on packed batches, on the first call."""
        self.require_keys(batch)
        if self.scorer is None:
            self.scorer = observe_scorer(self.module, self.prefers_rows, batch["input_ids"].device)

    def require_keys(self, batch: Any) -> None:
        """Raise InputError unless the batch is of the kind that this model learns from."""
        if missing := [key for key in self.batch_keys if not (isinstance(batch, Mapping) and key in batch)]:
            raise InputError(
                f"the batch has no `{missing[0]}`; this builder needs the dataset {self.dataset_name}, and a "
                "loader without a `collect_fn`"
            )

    def labels_of(self, batch: Any) -> None:
        """Return None, since no output has to be paired with labels for a metric."""
