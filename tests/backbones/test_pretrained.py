"""Which tensors a backbone takes from a file of weights. No layer's name decides that."""

import pytest
import torch
from torch import nn

from concern.errors import InputError
from structure.backbones.pretrained import load_weights
from structure.backbones.resnet import deformable_resnet18


def test_a_layer_that_is_named_like_an_offset_layer_is_loaded_and_required(tmp_path):
    trained, fresh = (nn.ModuleDict({"row_offset": nn.Linear(2, 2)}) for _ in range(2))
    torch.save(trained.state_dict(), tmp_path / "whole.pt")
    load_weights(fresh, tmp_path / "whole.pt")
    assert torch.equal(fresh["row_offset"].weight, trained["row_offset"].weight)
    torch.save({"row_offset.bias": torch.zeros(2)}, tmp_path / "part.pt")
    with pytest.raises(InputError, match=r"such as row_offset\.weight"):
        load_weights(fresh, tmp_path / "part.pt")


def test_offset_layers_are_loaded_if_the_file_has_them_and_else_stay_zero(tmp_path):
    backbone = deformable_resnet18(tmp_path / "weights.pt")
    weights = {name: value for name, value in backbone.state_dict().items() if "conv2_offset" not in name}
    torch.save(weights | {"layer2.0.conv2_offset.bias": torch.ones(27)}, tmp_path / "weights.pt")
    backbone.load_pretrained()
    assert backbone.layer2[0].conv2_offset.bias.eq(1).all()
    assert backbone.layer2[1].conv2_offset.bias.eq(0).all()
