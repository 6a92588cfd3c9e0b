"""The builders of the recipes `sft` and `dpo`."""

from dataclasses import dataclass, replace
from typing import Annotated, Any, ClassVar, Literal

import torch
from pydantic import NonNegativeInt, PositiveFloat
from torch import nn

from concern.code_origin import is_library_instance
from concern.config.markers import Role
from concern.errors import InputError
from structure.chat.preferences import PreferenceModel
from structure.chat.supervised import ChatModel
from structure.keywords import without_adapters


@dataclass
class ChatBuilder:
    """Train a causal language model of transformers on the assistant's tokens of `Conversations`.

    Args:
        model: A model such as `AutoModelForCausalLM.from_pretrained` returns, or a peft model around one.
        adapter: The peft config of a new adapter, such as a `peft.LoraConfig`. Without one, all the weights
            that `model` has not frozen are trained.
        attention: With `rows`, attention is computed over whole packed rows with a mask, so a step reads no
            value back from the device. With `auto`, a CPU attends within each conversation instead, which
            gives the same result with less work.
        new_tokens: The ids of tokens that the model has not been trained on. The embeddings grow to hold
            them, and their rows are trained even with LoRA.
    """

    labrig_task: ClassVar = "chat"

    model: Annotated[nn.Module, Role("model")]
    adapter: Annotated[Any, Role("adapter")] = None
    attention: Literal["auto", "rows"] = "auto"
    new_tokens: tuple[NonNegativeInt, ...] = ()

    def build(self, device: torch.device) -> nn.Module:
        """Return the model on the device, with the method `forward(batch, training)` that the loop calls."""
        return ChatModel(self.trainable_module(), self.attention == "rows").to(device)

    def trainable_module(self) -> nn.Module:
        """Return the model with its adapter. Raise InputError if it cannot be trained on conversations."""
        module: Any = self.model
        base: Any = without_adapters(module)
        is_pretrained = is_library_instance(base, "transformers.modeling_utils", "PreTrainedModel")
        if not is_pretrained or base.config.is_encoder_decoder or base.get_output_embeddings() is None:
            raise InputError(
                f"{type(self).__name__} needs a causal language model of transformers, which "
                f"{type(base).__name__} is not; load one with transformers' `AutoModelForCausalLM`"
            )
        make_room(base, max(self.new_tokens, default=0) + 1)
        if self.adapter is not None:
            import peft

            if getattr(base, "peft_config", None):
                raise InputError(
                    "the model was loaded with an adapter already; name the run that trained it or a folder "
                    "from `labrig export --merge`, or open it with `peft.AutoPeftModelForCausalLM."
                    "from_pretrained` and `is_trainable: true`, and set the builder's `adapter` to null"
                )
            module = peft.get_peft_model(module, training_rows(self.adapter, base, self.new_tokens))
        if module is base and getattr(base, "is_quantized", False):
            raise InputError(
                "a quantised model's own weights cannot be trained; give the builder an `adapter`"
            )
        if module is not base and module.active_peft_config.is_prompt_learning:
            raise InputError("a learnt prompt cannot precede each of a row's conversations; use LoRA instead")
        return module


@dataclass
class PreferenceBuilder(ChatBuilder):
    """Train a causal language model on `Preferences`, by direct preference optimisation (DPO).

    The reference is the model as the run started. With an adapter, only the adapter is copied for that.

    Args:
        beta: How strongly the model is held to the reference. A reward is `beta` times an answer's gain in
            log-probability.
    """

    beta: PositiveFloat = 0.1

    def build(self, device: torch.device) -> nn.Module:
        """Return the model on the device, with the method `forward(batch, training)` that the loop calls."""
        return PreferenceModel(self.trainable_module(), self.attention == "rows", self.beta).to(device)


@torch.no_grad()
def make_room(model: Any, size: int) -> None:
    """Give the embeddings and the head at least `size` rows. A new row starts as the mean of the old ones."""
    old_size = model.config.get_text_config().vocab_size
    if size <= old_size:
        return
    # transformers would draw the rows at random, and a run must find the same ones when it is reopened.
    model.resize_token_embeddings(size, mean_resizing=False)
    for layer in (model.get_input_embeddings(), model.get_output_embeddings()):
        for weight in layer.parameters():
            weight[old_size:] = mean_row(weight[:old_size])


def mean_row(rows: torch.Tensor) -> torch.Tensor:
    """Return the mean of the rows, with the same bits on any device and with any number of threads."""
    return torch.as_tensor(rows.float().cpu().numpy().mean(0, dtype="float64"))


def training_rows(adapter: Any, model: Any, tokens: tuple[int, ...]) -> Any:
    """Return the adapter's config, changed to train these tokens' rows of the embeddings and of the head."""
    if not tokens:
        return adapter
    if getattr(adapter, "trainable_token_indices", True):
        raise InputError("`new_tokens` needs no adapter, or a LoRA without `trainable_token_indices`")
    layers = [model.get_input_embeddings(), model.get_output_embeddings()]
    if layers[0].weight is layers[1].weight:  # peft keeps the two tied.
        layers.pop()
    rows = {name: sorted(set(tokens)) for name, layer in model.named_modules() if layer in layers}
    return replace(adapter, trainable_token_indices=rows)


def quantized_to(
    bits: Literal[4, 8] | None, dtype: Literal["float32", "bfloat16", "float16"] = "float32"
) -> Any:
    """Return the `quantization_config` of bitsandbytes for this many bits, or None for no quantisation.

    4 bits are the NF4 of QLoRA, whose layers compute in `dtype`.
    """
    if bits is None:
        return None
    from transformers import BitsAndBytesConfig

    if bits == 8:
        return BitsAndBytesConfig(load_in_8bit=True)
    return BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype=dtype)
