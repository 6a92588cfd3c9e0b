"""The deformable convolution's Triton kernels. They are skipped where there is no GPU."""

import pytest
import torch

from structure.backbones.deformable import deformable_conv

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU")


def layer(channels=128, size=(19, 13), stride=1, steered_at=None, spread=3, dtype=torch.float32):
    """An input, a steering and a weight, all channels-last."""
    torch.manual_seed(0)
    steering = torch.randn(3, 27, *((side - 1) // (steered_at or stride) + 1 for side in size))
    # The gradient jumps at whole pixels, so keep clear of them: grid_sample rounds to either side.
    offsets = steering[:, :18]
    offsets.copy_((offsets * spread).round() + torch.randint_like(offsets, 1, 8) / 8 if spread else 0)
    tensors = torch.randn(3, channels, *size).to(dtype), steering.to(dtype), torch.randn(24, channels, 3, 3)
    return [one.to("cuda", memory_format=torch.channels_last) for one in tensors]


def output_and_gradients(tensors, stride=1, conv=deformable_conv):
    tensors = [one.detach().requires_grad_() for one in tensors]
    with torch.autocast("cuda", torch.bfloat16, enabled=tensors[0].dtype == torch.bfloat16):
        output = conv(*tensors, stride)
    upstream = (torch.arange(output.numel(), device=output.device) * 7 % 11 - 5).view(output.shape)
    return [output.detach(), *torch.autograd.grad(output, tensors, upstream.to(output.dtype))]


def assert_near_float64(tensors, stride=1):
    tolerance = 2e-2 if tensors[0].dtype == torch.bfloat16 else 1e-4
    expected = output_and_gradients([one.double() for one in tensors], stride)
    for ours, theirs in zip(output_and_gradients(tensors, stride), expected, strict=True):
        torch.testing.assert_close(ours.double(), theirs, rtol=0, atol=tolerance * theirs.abs().max().item())


def assert_same_bits(ones, others):
    assert [torch.equal(one, other) for one, other in zip(ones, others, strict=True)] == [True] * 4


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"dtype": torch.bfloat16},
        {"spread": 15},
        {"spread": 0, "size": (16, 8)},  # as training starts; grid_sample is exact at these sizes
        {"channels": 136, "stride": 2},
        {"channels": 136, "stride": 2, "steered_at": 1},
    ],
    ids=str,
)
def test_the_output_and_gradients_are_those_of_grid_sample(options):
    assert_near_float64(layer(**options), options.get("stride", 1))


def test_every_tap_may_land_on_one_pixel():
    x, steering, weight = layer()
    steering[:, 0:18:2] = 5.5 - torch.arange(19, device="cuda")[:, None]
    steering[:, 1:18:2] = 5.5 - torch.arange(13, device="cuda")
    assert_near_float64([x, steering, weight])


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_the_output_has_the_memory_format_of_the_input(layout):
    tensors = [one.contiguous(memory_format=layout) for one in layer()]
    assert deformable_conv(*tensors, 1).is_contiguous(memory_format=layout)
    assert_near_float64(tensors)


@pytest.mark.parametrize("offset", ["nan", "inf", "-inf"])
def test_an_offset_that_is_not_finite_spoils_its_own_pixel(offset):
    x, steering, weight = layer()
    steering[1, 4, 2, 3] = float(offset)
    output, *_ = output_and_gradients([x, steering, weight])
    assert output.isnan().any(1).nonzero().tolist() == [[1, 2, 3]]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_repeats_have_the_same_bits(dtype):
    tensors = layer(size=(80, 80), dtype=dtype)
    first = output_and_gradients(tensors)
    for _ in range(5):
        assert_same_bits(output_and_gradients(tensors), first)


def test_a_cuda_graph_replays_it_on_new_inputs():
    tensors, graph = layer(size=(40, 40), dtype=torch.bfloat16), torch.cuda.CUDAGraph()
    output_and_gradients(tensors)  # compiles the kernels
    with torch.cuda.graph(graph):
        replayed = output_and_gradients(tensors)
    for one in tensors:
        one.copy_(one.flip(0))
    graph.replay()
    assert_same_bits(replayed, output_and_gradients(tensors))


def test_it_compiles_as_one_graph():
    tensors = layer(dtype=torch.bfloat16)
    compiled = torch.compile(deformable_conv, fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(output_and_gradients(tensors, conv=compiled), output_and_gradients(tensors))
