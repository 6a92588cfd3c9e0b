"""Triton kernels that read a deformable convolution's taps, and that give the gradients without atomics.

All tensors are dense, with the channels last. An offset map holds, for each output pixel, the (dy, dx) of its
nine taps and then their nine mask logits. A sample is one tap of one output pixel. A sample's cell is the
square between the four pixels that it reads, so an image has (height + 1) × (width + 1) cells.
"""

# Triton reads a kernel's annotations, and takes none but constexpr.
# ruff: noqa: ANN001, ANN201
# mypy: allow-untyped-defs, allow-incomplete-defs

import torch
import triton
import triton.language as tl
from torch import Tensor

# The block sizes are fixed. Autotuning could choose another order of summing in each run, and cannot be
# captured in a CUDA graph.
READ_SAMPLES, READ_CHANNELS, READ_WARPS = 32, 64, 4
STEER_SAMPLES, STEER_CHANNELS, STEER_WARPS = 32, 64, 4
GATHER_PIXELS, GATHER_SAMPLES, GATHER_CHANNELS, GATHER_WARPS = 8, 4, 128, 4
# Unless it is allowed this many, ptxas saves registers by waiting for one load before it starts the next.
REGISTERS = 168

# Without `do_not_specialize`, Triton compiles a kernel again when a size is 1 or a multiple of 16.
kernel_for_any_size = triton.jit(do_not_specialize=["height", "width"])


@triton.jit
def samples_of_program(height, width, STRIDE: tl.constexpr, SAMPLES: tl.constexpr):
    """Return the samples (taps of output pixels) that this Triton program handles, all in one output row.

    The six results give, for each sample: its number, whether it lies within the row, its output pixel, its
    tap from 0 to 8, and the y and x that it would read in the image if it were not moved.
    """
    rows, columns = (height - 1) // STRIDE + 1, (width - 1) // STRIDE + 1
    in_row = tl.program_id(0) * SAMPLES + tl.arange(0, SAMPLES)
    row, column, tap = tl.program_id(1), in_row // 9, in_row % 9
    pixel = (tl.program_id(2).to(tl.int64) * rows + row) * columns + column
    y, x = row * STRIDE + tap // 3 - 1, column * STRIDE + tap % 3 - 1
    return pixel * 9 + tap, column < columns, pixel, tap, y, x


@triton.jit
def moved(start, offset, size):
    """Return the pixel at or before `start + offset` on one axis, and the fraction of a pixel beyond it.

    The pixel is -2 if the place is too far outside the image to touch it. An offset that is not finite counts
    as such a place, and its fraction is NaN, which reaches the output.
    """
    whole = tl.floor(offset)
    before = start + whole
    return tl.where((before >= -1) & (before < size), before, -2.0).to(tl.int32), offset - whole


@triton.jit
def steered(offset_map, exists, tap, y, x, height, width):
    """Load each sample's offsets and mask logit, and return where in the image the sample reads.

    The results are the row and column of the top left of its four pixels, how far down and to the right of
    that pixel it lies, and its mask.
    """
    top, down = moved(y, tl.load(offset_map + 2 * tap, exists, 0.0).to(tl.float32), height)
    left, right = moved(x, tl.load(offset_map + 2 * tap + 1, exists, 0.0).to(tl.float32), width)
    return top, left, down, right, tl.sigmoid(tl.load(offset_map + 18 + tap, exists, 0.0).to(tl.float32))


@triton.jit
def load_rows(table, row, wanted, channel, CHANNELS: tl.constexpr):
    """Load rows of a table that is CHANNELS wide, as float32. A row that is not `wanted` gives zeros."""
    places = table + tl.expand_dims(row, -1) * CHANNELS + channel
    return tl.load(places, tl.expand_dims(wanted, -1) & (channel < CHANNELS), 0.0).to(tl.float32)


@triton.jit
def load_corners(images, top, left, height, width, channel, CHANNELS: tl.constexpr):
    """Load the four pixels around each sample, in row order. A pixel outside the image gives zeros."""
    pixel = (tl.program_id(2).to(tl.int64) * height + top) * width + left
    has_top, has_bottom = top >= 0, (top >= -1) & (top + 1 < height)
    has_left, has_right = left >= 0, (left >= -1) & (left + 1 < width)
    return (
        load_rows(images, pixel, has_top & has_left, channel, CHANNELS),
        load_rows(images, pixel + 1, has_top & has_right, channel, CHANNELS),
        load_rows(images, pixel + width, has_bottom & has_left, channel, CHANNELS),
        load_rows(images, pixel + width + 1, has_bottom & has_right, channel, CHANNELS),
    )


@triton.jit
def corner_shares(down, right, mask):
    """Return the bilinear weights of the four pixels around a sample, in row order, times its mask."""
    upper, lower = mask * (1 - down), mask * down
    return upper * (1 - right), upper * right, lower * (1 - right), lower * right


@kernel_for_any_size
def read_kernel(
    images,
    offset_map,
    taps,
    height,
    width,
    STRIDE: tl.constexpr,
    CHANNELS: tl.constexpr,
    BLOCK: tl.constexpr,
    SAMPLES: tl.constexpr,
):
    """Fill `taps` with the images' values at each moved tap, interpolated bilinearly and masked."""
    sample, exists, pixel, tap, y, x = samples_of_program(height, width, STRIDE, SAMPLES)
    top, left, down, right, mask = steered(offset_map + pixel * 27, exists, tap, y, x, height, width)
    share_a, share_b, share_c, share_d = corner_shares(down[:, None], right[:, None], mask[:, None])
    for first in range(0, CHANNELS, BLOCK):
        channel = first + tl.arange(0, BLOCK)
        a, b, c, d = load_corners(images, top, left, height, width, channel, CHANNELS)
        value = a * share_a + b * share_b + c * share_c + d * share_d
        tl.store(taps + sample[:, None] * CHANNELS + channel, value, exists[:, None] & (channel < CHANNELS))


@kernel_for_any_size
def steer_kernel(
    images,
    offset_map,
    taps_grad,
    offset_map_grad,
    cells,
    shares,
    height,
    width,
    STRIDE: tl.constexpr,
    CHANNELS: tl.constexpr,
    BLOCK: tl.constexpr,
    SAMPLES: tl.constexpr,
):
    """Fill `offset_map_grad` with the gradient for each tap's two offsets and its mask logit.

    For `gather_kernel`, it also fills `cells` with the square of pixels that each sample reads (-1 for none),
    and `shares` with the weights of those four pixels.
    """
    sample, exists, pixel, tap, y, x = samples_of_program(height, width, STRIDE, SAMPLES)
    top, left, down, right, mask = steered(offset_map + pixel * 27, exists, tap, y, x, height, width)
    dot_a = tl.zeros([SAMPLES], tl.float32)
    dot_b, dot_c, dot_d = dot_a, dot_a, dot_a
    for first in range(0, CHANNELS, BLOCK):
        channel = first + tl.arange(0, BLOCK)
        grad = load_rows(taps_grad, sample, exists, channel, CHANNELS)
        a, b, c, d = load_corners(images, top, left, height, width, channel, CHANNELS)
        dot_a += tl.sum(grad * a, 1)
        dot_b += tl.sum(grad * b, 1)
        dot_c += tl.sum(grad * c, 1)
        dot_d += tl.sum(grad * d, 1)

    share_a, share_b, share_c, share_d = corner_shares(down, right, mask)
    y_grad = mask * ((dot_c - dot_a) * (1 - right) + (dot_d - dot_b) * right)
    x_grad = mask * ((dot_b - dot_a) * (1 - down) + (dot_d - dot_c) * down)
    logit_grad = (1 - mask) * (dot_a * share_a + dot_b * share_b + dot_c * share_c + dot_d * share_d)
    tl.store(offset_map_grad + pixel * 27 + 2 * tap, y_grad, exists)
    tl.store(offset_map_grad + pixel * 27 + 2 * tap + 1, x_grad, exists)
    tl.store(offset_map_grad + pixel * 27 + 18 + tap, logit_grad, exists)

    cell = (tl.program_id(2) * (height + 1) + top + 1) * (width + 1) + left + 1
    tl.store(cells + sample, tl.where((top >= -1) & (left >= -1), cell, -1), exists)
    tl.store(shares + sample * 4, share_a, exists)
    tl.store(shares + sample * 4 + 1, share_b, exists)
    tl.store(shares + sample * 4 + 2, share_c, exists)
    tl.store(shares + sample * 4 + 3, share_d, exists)


@triton.jit
def two_cells(starts, exists):
    """Return the bounds of two neighbouring cells in the list of samples that is sorted by cell.

    The results are where the first cell's samples start, where the second's start, and where those end.
    """
    return tl.load(starts, exists, 0), tl.load(starts + 1, exists, 0), tl.load(starts + 2, exists, 0)


@kernel_for_any_size
def gather_kernel(
    taps_grad,
    shares,
    order,
    starts,
    images_grad,
    height,
    width,
    CHANNELS: tl.constexpr,
    BLOCK: tl.constexpr,
    PIXELS: tl.constexpr,
    SAMPLES: tl.constexpr,
):
    """Fill `images_grad`: each pixel sums the gradients of the samples that read it, times their weights.

    Those are the samples in the two cells above the pixel, and then in the two below. `order` lists all
    samples sorted by cell, and `starts` says where each cell's begin in it. The order of the sum is thus
    fixed, which it would not be with atomic adds.
    """
    blocks: tl.constexpr = (CHANNELS + BLOCK - 1) // BLOCK
    channel = tl.program_id(0) % blocks * BLOCK + tl.arange(0, BLOCK)
    x = tl.program_id(0) // blocks * PIXELS + tl.arange(0, PIXELS)[:, None]
    y, image, exists = tl.program_id(1), tl.program_id(2), x < width
    cell = (image * (height + 1) + y) * (width + 1) + x
    above, above_right, above_end = two_cells(starts + cell, exists)
    below, below_right, below_end = two_cells(starts + cell + width + 1, exists)
    count_above = above_end - above
    count = count_above + below_end - below

    # With the pixels on the first axis, a pixel's samples stay in one thread's registers.
    total = tl.zeros([PIXELS, BLOCK], tl.float32)
    # Each round takes several samples, so that their loads overlap.
    for first in range(0, tl.max(count), SAMPLES):
        turn = first + tl.arange(0, SAMPLES)[None, :]
        is_above, wanted = turn < count_above, turn < count
        rank = tl.where(is_above, above + turn, below + turn - count_above)
        # To a sample that is above and to the left, this pixel is the last corner.
        corner = tl.where(is_above, 2 + (rank < above_right), rank < below_right)
        sample = tl.load(order + rank, wanted, 0)
        share = tl.load(shares + sample * 4 + corner, wanted, 0.0)
        total += tl.sum(load_rows(taps_grad, sample, wanted, channel, CHANNELS) * share[:, :, None], 1)
    pixel = (image.to(tl.int64) * height + y) * width + x
    tl.store(images_grad + pixel * CHANNELS + channel, total, exists & (channel < CHANNELS))


def read(images: Tensor, offset_map: Tensor, stride: int) -> Tensor:
    """Launch `read_kernel`, and return the moved and masked taps, of shape [N, rows, columns, 9 × C]."""
    count, height, width, channels = images.shape
    _, rows, columns, _ = offset_map.shape
    taps = images.new_empty(count, rows, columns, 9 * channels)
    constants = stride, channels, READ_CHANNELS, READ_SAMPLES
    read_kernel[triton.cdiv(9 * columns, READ_SAMPLES), rows, count](
        images, offset_map, taps, height, width, *constants, num_warps=READ_WARPS, maxnreg=REGISTERS
    )
    return taps


def gradients(taps_grad: Tensor, images: Tensor, offset_map: Tensor, stride: int) -> tuple[Tensor, Tensor]:
    """Return the gradients for the images and the offset map, given the gradient of the taps.

    One kernel finds the offset map's gradient and the cell that each sample reads. The samples are then
    sorted by cell, so that a second kernel can gather each pixel's gradient in a fixed order.
    """
    count, height, width, channels = images.shape
    _, rows, columns, _ = offset_map.shape
    images_grad, offset_map_grad = images.new_empty(images.shape), offset_map.new_empty(offset_map.shape)
    # int32 is enough: sort refuses more samples than it can count, and up to stride 2 there are fewer cells.
    cells = images.new_empty(count * rows * columns * 9, dtype=torch.int32)
    shares = images.new_empty(len(cells), 4, dtype=torch.float32)
    tensors = images, offset_map, taps_grad, offset_map_grad, cells, shares
    constants = stride, channels, STEER_CHANNELS, STEER_SAMPLES
    steer_kernel[triton.cdiv(9 * columns, STEER_SAMPLES), rows, count](
        *tensors, height, width, *constants, num_warps=STEER_WARPS, maxnreg=REGISTERS
    )

    cells, order = cells.sort(stable=True)
    every_cell = torch.arange(count * (height + 1) * (width + 1) + 1, dtype=torch.int32, device=cells.device)
    starts = torch.searchsorted(cells, every_cell, out_int32=True)
    tables = taps_grad, shares, order, starts
    constants = channels, GATHER_CHANNELS, GATHER_PIXELS, GATHER_SAMPLES
    gather_kernel[triton.cdiv(width, GATHER_PIXELS) * triton.cdiv(channels, GATHER_CHANNELS), height, count](
        *tables, images_grad, height, width, *constants, num_warps=GATHER_WARPS, maxnreg=REGISTERS
    )
    return images_grad, offset_map_grad
