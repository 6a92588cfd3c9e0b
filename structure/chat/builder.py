"""The builders of the recipes `sft` and `dpo`."""

from dataclasses import dataclass
from typing import Annotated, Any, ClassVar, Literal

import torch
from pydantic import PositiveFloat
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
    """

    labrig_task: ClassVar = "chat"

    model: Annotated[nn.Module, Role("model")]
    adapter: Annotated[Any, Role("adapter")] = None
    attention: Literal["auto", "rows"] = "auto"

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
        if self.adapter is not None:
            import peft

            if getattr(base, "peft_config", None):
                raise InputError(
                    "the model was loaded with an adapter already; name the run that trained it or a folder "
                    "from `labrig export --merge`, or open it with `peft.AutoPeftModelForCausalLM."
                    "from_pretrained` and `is_trainable: true`, and set the builder's `adapter` to null"
                )
            module = peft.get_peft_model(module, self.adapter)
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
