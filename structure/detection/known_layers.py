"""Checking whether a detector runs only labrig's and torch's code, so that its layers may be rewritten."""

from torch import nn

from structure.backbones import mobilenet, resnet
from structure.backbones.ink import InkBackbone
from structure.backbones.plain import PlainBackbone
from structure.backbones.plain_layers import is_unmodified
from structure.backbones.slim import SlimBackbone
from structure.backbones.timm_models import TimmBackbone
from structure.detection.attention import ScaleFusion
from structure.detection.decoder import SegDetector, SegSpatialScaleDetector
from structure.detection.losses import BalanceBCELoss, BCEDiceLoss, DiceLoss, L1BalanceCELoss
from structure.detection.model import SegDetectorModel
from structure.detection.unet import UNetDecoder

TORCH_LAYERS = {member for member in vars(nn).values() if isinstance(member, type)}
BACKBONE_LAYERS = {
    InkBackbone,
    PlainBackbone,
    SlimBackbone,
    TimmBackbone,
    mobilenet.mobilenet_v3_large,
    mobilenet.InvertedResidual,
    mobilenet.SqueezeExcite,
    resnet.resnet18,
    resnet.resnet34,
    resnet.resnet50,
    resnet.resnet101,
    resnet.resnet152,
    resnet.deformable_resnet18,
    resnet.deformable_resnet50,
    resnet.BasicBlock,
    resnet.Bottleneck,
}
DECODER_LAYERS = {SegDetector, SegSpatialScaleDetector, ScaleFusion, UNetDecoder}
LOSSES = {BalanceBCELoss, BCEDiceLoss, DiceLoss, L1BalanceCELoss}
KNOWN_LAYERS = {SegDetectorModel, *TORCH_LAYERS, *BACKBONE_LAYERS, *DECODER_LAYERS, *LOSSES}


def has_only_known_layers(model: nn.Module) -> bool:
    """Return whether the model is a SegDetectorModel that runs no user-defined code.

    Such code may depend on a layer's weights, its output or a tensor's layout, which optimisations such as
    folding batch norms would change.
    """
    return type(model) is SegDetectorModel and all(map(is_known_layer, model.modules()))


def is_known_layer(module: nn.Module) -> bool:
    """Return whether a module is of one of labrig's or torch's classes, and behaves as that class does.

    A subclass does not count. Nor does a module with a hook, or with a method that was replaced.
    """
    if type(module) not in KNOWN_LAYERS or not is_unmodified(module):
        return False
    return not any(callable(value) and hasattr(type(module), name) for name, value in vars(module).items())
