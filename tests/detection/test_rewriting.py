"""Which detectors are rewritten for speed, and which names of a DB checkpoint are translated."""

import pytest
import torch
from torch import nn

from concern.config.registry import Builtin
from experiment.catalogue import built_in_components
from structure.backbones.slim import SlimBackbone
from structure.detection.decoder import SegDetector
from structure.detection.inference import rewrite_for_onnx, speed_up
from structure.detection.known_layers import KNOWN_LAYERS
from structure.detection.model import SegDetectorModel

BATCH = {"image": torch.randn(2, 3, 64, 64, generator=torch.Generator().manual_seed(0))}


def small_detector():
    torch.manual_seed(0)
    model = SegDetectorModel(SlimBackbone(), SegDetector((16, 32, 48, 64), 16))
    for module in model.modules():
        if isinstance(module, nn.BatchNorm2d):
            nn.init.normal_(module.running_mean, std=0.2)
            nn.init.uniform_(module.running_var, 0.1, 0.5)
    return model.eval()


class NormalizedConv(nn.Conv2d):
    __module__ = "structure.layers"  # A user who works inside a checkout may well put it there.

    def forward(self, images):
        return nn.functional.conv2d(images, self.weight / self.weight.norm(), None, 2, 1)


def subclass_a_conv(model):
    model.backbone.stages[0][0] = NormalizedConv(3, 8, 3)


def hook_an_output(model):
    model.backbone.stages[0][0].register_forward_hook(lambda module, inputs, output: output.abs())


def hook_an_input(model):
    model.backbone.stages[0][1].register_forward_pre_hook(lambda module, inputs: inputs[0].abs())


def replace_a_method(model):
    model.backbone.stages[0][1].forward = torch.tanh


def parametrize_a_weight(model):
    nn.utils.parametrizations.weight_norm(model.backbone.stages[0][0])


def use_batch_statistics(model):
    model.backbone.stages[0][1] = nn.BatchNorm2d(8, track_running_stats=False).eval()


def extend_the_head(model):
    model.decoder.binarize.append(nn.Tanh())


def swap_the_heads_activation(model):
    model.decoder.binarize[5] = nn.Sigmoid()


@pytest.mark.parametrize(
    "change",
    [
        subclass_a_conv,
        hook_an_output,
        hook_an_input,
        replace_a_method,
        parametrize_a_weight,
        use_batch_statistics,
        extend_the_head,
        swap_the_heads_activation,
    ],
)
@torch.no_grad()
def test_a_detector_that_the_user_changed_keeps_its_maps(change):
    model = small_detector()
    change(model)
    maps = model(BATCH, training=False)
    torch.testing.assert_close(rewrite_for_onnx(model)(BATCH, training=False), maps, rtol=0, atol=1e-5)
    speed_up(model)
    torch.testing.assert_close(model(BATCH, training=False), maps, rtol=0, atol=1e-5)


def test_an_unchanged_detector_loses_its_norms_and_transposed_convolutions():
    layers = set(map(type, rewrite_for_onnx(small_detector()).modules()))
    assert nn.PixelShuffle in layers and not layers & {nn.BatchNorm2d, nn.ConvTranspose2d}


def test_every_built_in_part_of_a_detector_is_known():
    parts = {
        name: entry
        for name, entry in built_in_components().items()
        if entry.role in ("backbone", "decoder", "loss")
        and entry.module.startswith(("structure.backbones.", "structure.detection."))
    }
    assert parts["UNetDecoder"] == Builtin("decoder", "structure.detection.unet")
    assert parts.keys() <= {layer.__name__ for layer in KNOWN_LAYERS}


def test_a_users_layer_with_one_of_dbs_names_gets_its_weights():
    model = small_detector()
    model.backbone.smooth = nn.Conv2d(4, 4, 1)
    model.decoder.in2 = nn.Conv2d(4, 4, 1)
    saved = {name: value + 1 for name, value in model.state_dict().items()}
    db_weights = {f"model.module.{name}": value for name, value in saved.items()}
    db_weights["model.module.backbone.fc.weight"] = torch.zeros(3)
    torch.testing.assert_close(model.translate_weights(db_weights), saved, rtol=0, atol=0)
