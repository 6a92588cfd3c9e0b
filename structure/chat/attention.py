"""Attention masks that keep apart the conversations of a packed row.

transformers describes each kind of layer's mask, such as a sliding window, as a function of two positions. It
gives that function to the mask maker of the attention in use. The makers here apply the function within each
conversation, and allow nothing between conversations.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from concern.tensors import map_tensors

MaskMaker = Callable[..., Any]


@contextmanager
def making_masks(attention: str, replacement: MaskMaker, *arguments: Any) -> Iterator[None]:
    """Within the block, make an attention's masks with `replacement(usual maker, *arguments, **keywords)`."""
    from transformers import AttentionMaskInterface

    original = AttentionMaskInterface()[attention]
    AttentionMaskInterface.register(attention, partial(replacement, original, *arguments))
    try:
        yield
    finally:
        AttentionMaskInterface.register(attention, original)


def mask_for_rows(original: MaskMaker, positions: Tensor, *, mask_function: Any, **keywords: Any) -> Any:
    """Return the mask of whole packed rows, whose `positions` restart at 0. No value is read back."""
    conversations = (positions == 0).cumsum(1)

    def may_attend(row: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        is_allowed = mask_function(row, head, positions[row, query], positions[row, key])
        return is_allowed & (conversations[row, query] == conversations[row, key])

    keywords |= {"attention_mask": None, "allow_is_causal_skip": False, "allow_is_bidirectional_skip": False}
    return original(mask_function=may_attend, **keywords)


def mask_for_conversations(original: MaskMaker, lengths: list[int], **keywords: Any) -> Tensor:
    """Return the `sdpa` mask of one row that holds conversations of these lengths, as a BlockDiagonal."""
    keywords |= {"attention_mask": None, "allow_is_bidirectional_skip": False}
    blocks = [original(**keywords | {"q_length": length, "kv_length": length}) for length in lengths]
    return BlockDiagonal.of(lengths, blocks, keywords["device"])


class BlockDiagonal(Tensor):
    """A boolean mask that torch's attention applies one block at a time, skipping all that is outside them.

    So the work grows with the squares of the conversations' lengths, and not with the square of the row's.
    Any other function gets the mask in full.
    """

    lengths: list[int]
    blocks: list[Tensor | None]  # None stands for the plain causal mask.
    placeholder: Tensor

    @classmethod
    def of(cls, lengths: list[int], blocks: list[Tensor | None], device: torch.device) -> "BlockDiagonal":
        placeholder = torch.ones((), dtype=torch.bool, device=device).expand(1, 1, sum(lengths), sum(lengths))
        # The tensor itself is empty, so code that lost its class would fail, and not attend to everything.
        mask = placeholder.new_empty(0).as_subclass(cls)
        mask.lengths, mask.blocks, mask.placeholder = lengths, blocks, placeholder
        return mask

    def in_full(self) -> Tensor:
        """Return the mask as an ordinary tensor."""
        blocks = [
            self.placeholder[0, 0, :length, :length].tril() if block is None else block[0, 0]
            for length, block in zip(self.lengths, self.blocks, strict=True)
        ]
        return torch.block_diag(*blocks)[None, None]

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        """Attend block by block, or call any other torch function with the mask in full."""
        kwargs = kwargs or {}
        if func is scaled_dot_product_attention and len(args) == 3:
            return attend_by_block(*args, **kwargs)
        # `__get__` only reads an attribute, such as `shape`.
        needs_values = getattr(func, "__name__", None) != "__get__"

        def plain(tensor: Tensor) -> Tensor:
            if not isinstance(tensor, BlockDiagonal):
                return tensor
            return tensor.in_full() if needs_values else tensor.placeholder

        args, kwargs = map_tensors((args, kwargs), plain)
        return func(*args, **kwargs)


def attend_by_block(
    query: Tensor, key: Tensor, value: Tensor, attn_mask: BlockDiagonal, **options: Any
) -> Tensor:
    """Return `scaled_dot_product_attention` under a BlockDiagonal mask, with one call for each block."""
    queries, keys, values = (tensor.split(attn_mask.lengths, dim=2) for tensor in (query, key, value))
    outputs = []
    for index, block in enumerate(attn_mask.blocks):
        options |= {"attn_mask": block, "is_causal": block is None}
        outputs.append(scaled_dot_product_attention(queries[index], keys[index], values[index], **options))
    # The caller wants the tokens before the heads in memory. Joining them in that order saves it a copy.
    return torch.cat([output.transpose(1, 2) for output in outputs], dim=1).transpose(1, 2)
