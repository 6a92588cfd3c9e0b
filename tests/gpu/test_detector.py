"""The detector's rewritten stem and heads. They are skipped where there is no GPU."""

import pytest
import torch
from torch import nn

from experiment.model.layout import to_channels_last
from structure.backbones import plain_layers
from structure.backbones.resnet import resnet18
from tests.detection.test_fast_layers import random_decoder, random_features

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU")


def test_the_rewritten_layers_give_the_plain_outputs_and_gradients(monkeypatch):
    # In float64 neither form rounds to TF32.
    models = nn.ModuleList([resnet18(pretrained=False), random_decoder()]).to("cuda", torch.float64)
    to_channels_last(models)
    backbone, decoder = models
    images = torch.randn(2, 3, 64, 96).to("cuda", torch.float64)
    features = [level.to("cuda", torch.float64) for level in random_features()]

    def results():
        outputs = [backbone.apply_stem(images), *decoder(features, training=True).values()]
        loss = sum(output.square().mean() for output in outputs)
        return outputs, torch.autograd.grad(loss, [backbone.conv1.weight, *decoder.parameters()])

    rewritten = results()
    monkeypatch.setattr(plain_layers, "REWRITTEN_DEVICES", ())
    torch.testing.assert_close(rewritten, results(), rtol=0, atol=1e-5)
