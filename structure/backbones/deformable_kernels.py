"""Triton kernels that read a deformable convolution's taps, and that give the gradients without atomics.

All tensors are contiguous, with the channels last. A tap is one of the nine positions that a 3 × 3 kernel
reads. An offset map holds, for each output pixel, the (dy, dx) of its nine taps and then their nine mask
logits. A sample is one tap of one output pixel. A sample's cell is the square between the four pixels that it
reads, so an image has (height + 1) × (width + 1) cells.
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
# With a lower register limit, ptxas saves registers by waiting for one load before it starts the next.
REGISTERS = 168

# Without `do_not_specialize`, Triton compiles a kernel again when a size is 1 or a multiple of 16.
kernel_for_any_size = triton.jit(do_not_specialize=["height", "width"])


@triton.jit
def samples_of_program(height, width, STRIDE: tl.constexpr, SAMPLES: tl.constexpr):
    """Return the block of samples that this Triton program handles, all in one row of the output.

    A sample is one of the nine kernel positions (taps) of one output pixel. The six results give, for each
    sample: its flat index, whether it is within the row's bounds, the flat index of its output pixel, its tap
    from 0 to 8, and the y and x that it would read in the input without an offset.
    """
    rows, columns = (height - 1) // STRIDE + 1, (width - 1) // STRIDE + 1
    in_row = tl.program_id(0) * SAMPLES + tl.arange(0, SAMPLES)
    row, column, tap = tl.program_id(1), in_row // 9, in_row % 9
    pixel = (tl.program_id(2).to(tl.int64) * rows + row) * columns + column
    y, x = row * STRIDE + tap // 3 - 1, column * STRIDE + tap % 3 - 1
    return pixel * 9 + tap, column < columns, pixel, tap, y, x


@triton.jit
def moved(start, offset, size):
    """Split the coordinate `start + offset` into its floor and its fraction, for bilinear interpolation.

    `size` is the image's length along this axis. The floor is replaced by -2 if the coordinate is so far
    outside the image that neither neighbouring pixel is inside. An offset that is not finite also gives -2,
    and a NaN fraction, which propagates to the output.
    """
    whole = tl.floor(offset)
    before = start + whole
    return tl.where((before >= -1) & (before < size), before, -2.0).to(tl.int32), offset - whole


@triton.jit
def steered(offset_map, exists, tap, y, x, height, width):
    """Load the offsets and the mask logit of each sample, and return where in the input it interpolates.

    A sample is one kernel position, `tap`, of one output pixel. `offset_map` points to that pixel's 27
    values: nine (dy, dx) pairs, and from index 18 nine mask logits. `y` and `x` are the position without an
    offset, and `exists` is the bounds mask.

    The results are the row and the column of the top-left pixel of the four to interpolate, the fractional
    distances down and to the right of that pixel, and the sigmoid of the mask logit.
    """
    top, down = moved(y, tl.load(offset_map + 2 * tap, exists, 0.0).to(tl.float32), height)
    left, right = moved(x, tl.load(offset_map + 2 * tap + 1, exists, 0.0).to(tl.float32), width)
    return top, left, down, right, tl.sigmoid(tl.load(offset_map + 18 + tap, exists, 0.0).to(tl.float32))


@triton.jit
def load_rows(table, row, wanted, channel, CHANNELS: tl.constexpr):
    """Load `table[row, channel]` as float32, from a table with CHANNELS columns.

    The result is zero where the mask `wanted` is false, or where `channel` is out of range.
    """
    places = table + tl.expand_dims(row, -1) * CHANNELS + channel
    return tl.load(places, tl.expand_dims(wanted, -1) & (channel < CHANNELS), 0.0).to(tl.float32)


@triton.jit
def load_corners(images, top, left, height, width, channel, CHANNELS: tl.constexpr):
    """Load the four pixels for bilinear interpolation: top left, top right, bottom left, bottom right.

    `top` and `left` locate the first pixel for each sample. A pixel outside the image gives zeros.
    """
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
    """Return the bilinear weights of the four pixels around a sample, in row-major order, times `mask`.

    `down` and `right` are the sample's fractional distances from the top-left pixel.
    """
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
    """Fill `taps` with the input's values at each offset kernel position, interpolated and masked.

    This is the im2col step of a deformable convolution. `images` is [N, H, W, C], `offset_map` is
    [N, rows, columns, 27], and `taps` is [N, rows, columns, 9 × C]. Each program handles SAMPLES kernel
    positions, BLOCK channels at a time.
    """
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
    """Fill `offset_map_grad` with the gradients of each kernel position's two offsets and mask logit.

    `taps_grad` is the gradient of the output of `read_kernel`. A sample is one kernel position of one output
    pixel, and interpolates the four input pixels a, b, c and d. For `gather_kernel`, this also fills `cells`
    with the index of each sample's 2 × 2 square of pixels (-1 if it is outside the image), and `shares` with
    the four interpolation weights.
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
    """Load three consecutive items of `starts`, which bound the samples of two neighbouring cells.

    A cell is a 2 × 2 square of input pixels, and the samples are sorted by the cell that they interpolate.
    The results are the start of the first cell's samples, and the start and the end of the second cell's.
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
    """Fill `images_grad`: each input pixel sums the weighted gradients of the samples that read it.

    A sample is one kernel position of one output pixel. It interpolates a cell, which is a 2 × 2 square of
    input pixels, with the four weights in `shares`. A pixel belongs to two cells above it and two below.
    `order` lists all samples sorted by cell, and `starts` has the index in `order` of each cell's first
    sample. So the sum has a deterministic order, which it would not have with atomic adds.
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
    # Each iteration takes several samples, so that their loads overlap.
    for first in range(0, tl.max(count), SAMPLES):
        turn = first + tl.arange(0, SAMPLES)[None, :]
        is_above, wanted = turn < count_above, turn < count
        rank = tl.where(is_above, above + turn, below + turn - count_above)
        # For a sample in the cell above and to the left, this pixel is corner 3, the bottom right.
        corner = tl.where(is_above, 2 + (rank < above_right), rank < below_right)
        sample = tl.load(order + rank, wanted, 0)
        share = tl.load(shares + sample * 4 + corner, wanted, 0.0)
        total += tl.sum(load_rows(taps_grad, sample, wanted, channel, CHANNELS) * share[:, :, None], 1)
    pixel = (image.to(tl.int64) * height + y) * width + x
    tl.store(images_grad + pixel * CHANNELS + channel, total, exists & (channel < CHANNELS))


def read(images: Tensor, offset_map: Tensor, stride: int) -> Tensor:
    """Launch `read_kernel`, the im2col step of a deformable convolution, and return its output.

    `images` is [N, H, W, C], and `offset_map` is [N, rows, columns, 27]. The result is
    [N, rows, columns, 9 × C]: the masked input values at each output pixel's nine offset kernel positions.
    """
    count, height, width, channels = images.shape
    _, rows, columns, _ = offset_map.shape
    taps = images.new_empty(count, rows, columns, 9 * channels)
    constants = stride, channels, READ_CHANNELS, READ_SAMPLES
    read_kernel[triton.cdiv(9 * columns, READ_SAMPLES), rows, count](
        images, offset_map, taps, height, width, *constants, num_warps=READ_WARPS, maxnreg=REGISTERS
    )
    return taps


def gradients(taps_grad: Tensor, images: Tensor, offset_map: Tensor, stride: int) -> tuple[Tensor, Tensor]:
    """Return the gradients for `images` and `offset_map`, given the gradient of the output of `read`.

    One kernel computes the offset map's gradient, and finds the cell (2 × 2 input pixels) that each sample
    (one kernel position of one output pixel) interpolates. The samples are then sorted by cell, so that a
    second kernel can sum each input pixel's gradient in a deterministic order.
    """
    count, height, width, channels = images.shape
    _, rows, columns, _ = offset_map.shape
    images_grad, offset_map_grad = images.new_empty(images.shape), offset_map.new_empty(offset_map.shape)
    # int32 is enough: sort refuses more samples than int32 can index, and up to stride 2 there are fewer
    # cells than samples.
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
