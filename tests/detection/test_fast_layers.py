"""The forms in which a GPU trains a detector's stem and heads, run on a CPU against torch's plain layers."""

import copy

import pytest
import torch
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

from experiment.distributed.batch_norm import AnyDeviceSyncBatchNorm
from experiment.model.layout import to_channels_last
from structure.backbones import plain_layers
from structure.backbones.resnet import resnet18
from structure.detection.decoder import SegDetector


@pytest.fixture
def on_a_gpu(monkeypatch):
    return lambda: monkeypatch.setattr(plain_layers, "REWRITTEN_DEVICES", ("cpu",))


def channels_last(model):
    to_channels_last(model)
    return model


def random_decoder(**options):
    torch.manual_seed(0)
    decoder = SegDetector((4, 4, 4, 4), **{"inner_channels": 16, "adaptive": True} | options)
    # A new head's four pixels are equal, which would hide their order.
    for parameter in decoder.parameters():
        nn.init.normal_(parameter, std=0.3)
    return channels_last(decoder)


def random_features():
    generator = torch.Generator().manual_seed(1)
    return [torch.randn(2, 4, 8 // 2**level, 24 // 2**level, generator=generator) for level in range(4)]


def train_once(decoder):
    maps = decoder(random_features(), training=True)
    sum(
        (values * torch.linspace(0, 2, values.shape[-1])).square().mean() for values in maps.values()
    ).backward()
    return maps, [parameter.grad for parameter in decoder.parameters()], list(decoder.buffers())


def operators_of(function):
    with torch.profiler.profile() as profile:
        function()
    return [event.name for event in profile.events()]


@pytest.mark.parametrize(
    ("options", "convolutions"),
    [({}, 9), ({"bias": True, "inner_channels": 12}, 9), ({"serial": True}, 10), ({"adaptive": False}, 9)],
)
def test_the_heads_give_the_plain_maps_gradients_and_statistics(on_a_gpu, options, convolutions):
    plain = random_decoder(**options)
    rewritten = copy.deepcopy(plain)
    expected = train_once(plain)
    on_a_gpu()
    torch.testing.assert_close(train_once(rewritten), expected, rtol=0, atol=1e-5)
    operators = operators_of(lambda: rewritten(random_features(), training=True))
    assert operators.count("aten::conv2d") == convolutions and "aten::conv_transpose2d" not in operators


def test_a_cpu_and_a_contiguous_model_keep_the_plain_layers(on_a_gpu):
    def is_plain(decoder, backbone):
        images = torch.randn(2, 3, 16, 16)
        operators = operators_of(lambda: (decoder(random_features(), training=True), backbone(images)))
        return operators.count("aten::conv_transpose2d") == 4 and "aten::pad" not in operators

    models = nn.ModuleList([random_decoder(), channels_last(resnet18(pretrained=False))])
    assert is_plain(*models)
    on_a_gpu()
    assert not is_plain(*models)
    assert is_plain(*models.to(memory_format=torch.contiguous_format))


def flip_output(layer):
    layer.register_forward_hook(lambda module, inputs, output: output.flip(-1))


def flip_gradient(layer):
    layer.register_full_backward_pre_hook(lambda module, gradients: (gradients[0].flip(-1),))


@pytest.mark.parametrize(
    "change",
    [
        *(lambda head, index=index: flip_output(head[index]) for index in range(7)),
        flip_output,
        lambda head: flip_gradient(head[3]),
        lambda head: nn.utils.parametrizations.weight_norm(head[3]),
        lambda head: head.append(nn.Tanh()),
        lambda head: head.add_module("1", nn.Identity()),
        lambda head: head.add_module("5", nn.AvgPool2d(3, 1, 1)),
        lambda head: head.add_module("0", nn.Conv2d(16, 4, 3, padding=1)),
        lambda head: head.add_module("0", nn.Conv2d(16, 4, 3, padding=1, padding_mode="reflect")),
        lambda head: head.add_module("6", nn.ConvTranspose2d(4, 1, 4, 2, 1)),
        lambda head: head.add_module("4", AnyDeviceSyncBatchNorm(4).eval()),
        lambda head: head.requires_grad_(False).eval(),
    ],
)
def test_a_head_that_the_user_changed_keeps_its_function(on_a_gpu, change):
    def result():
        decoder = random_decoder()
        change(decoder.thresh)
        return train_once(channels_last(decoder))

    expected = result()
    on_a_gpu()
    torch.testing.assert_close(result(), expected, rtol=0, atol=1e-5)


def test_the_stem_gives_the_plain_features_and_gradients_at_any_size(on_a_gpu):
    on_a_gpu()
    backbone = channels_last(resnet18(pretrained=False))
    for size in [(32, 64), (33, 18), (6, 1)]:
        images = torch.randn(2, 3, *size, requires_grad=True)
        results = []
        for stem in (backbone.conv1, backbone.apply_stem):
            with FlopCounterMode(display=False) as counter:
                features = stem(images)
            gradients = torch.autograd.grad(features.square().mean(), [images, backbone.conv1.weight])
            results.append((features, gradients))
        torch.testing.assert_close(*results, rtol=0, atol=1e-5)
        assert counter.get_total_flops() == 2 * features.numel() * 16 * 4 * 4
    flip_output(backbone.conv1)
    images = torch.randn(1, 3, 8, 8)
    assert torch.equal(backbone.apply_stem(images), backbone.conv1(images))


def test_the_stem_and_the_heads_compile_into_one_graph_under_autocast(on_a_gpu):
    on_a_gpu()
    decoder, backbone = random_decoder(), channels_last(resnet18(pretrained=False))

    def forward(features, images):
        with torch.autocast("cpu", torch.bfloat16):
            return decoder(features, training=True), backbone.apply_stem(images)

    inputs = random_features(), torch.randn(1, 3, 8, 8)
    maps, _ = outputs = torch.compile(forward, backend="eager", fullgraph=True)(*inputs)
    torch.testing.assert_close(outputs, forward(*inputs))
    assert maps["thresh_binary"].dtype == torch.float32
