import pytest
import torch
from safetensors.torch import save_file

from concern.errors import InputError
from structure.backbones.timm_models import TimmBackbone

timm = pytest.importorskip("timm")


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("timm/test_convnext", {}),
        ("test_resnet", {}),
        ("swin_tiny_patch4_window7_224", {"embed_dim": 24, "strict_img_size": False}),
    ],
)
def test_any_model_with_stages_gives_four_normalised_maps(name, options):
    backbone = TimmBackbone(name, pretrained=False, norm=True, **options)
    maps = backbone(torch.randn(2, 3, 64, 96))
    for level, (features, channels) in enumerate(zip(maps, backbone.channels, strict=True)):
        assert features.shape == (2, channels, 16 // 2**level, 24 // 2**level)
        assert features.mean(1).abs().max() < 1e-4


def test_a_classifiers_file_is_loaded_only_on_request(tmp_path):
    classifier = timm.create_model("test_convnext")
    save_file(classifier.state_dict(), tmp_path / "model.safetensors")
    backbone = TimmBackbone("test_convnext", tmp_path / "model.safetensors")
    assert not torch.equal(backbone.model.stem_0.weight, classifier.stem[0].weight)
    backbone.load_pretrained()
    assert torch.equal(backbone.model.stem_0.weight, classifier.stem[0].weight)


@pytest.mark.parametrize(
    ("name", "message"), [("test_vit", "has features at strides"), ("convnex", "check `model_name`")]
)
def test_an_unsuitable_model_is_refused(name, message):
    with pytest.raises(InputError, match=message):
        TimmBackbone(name, pretrained=False)
