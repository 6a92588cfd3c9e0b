"""Image backbones. Each returns a list of feature maps, and has their channel counts in `channels`.

Detection needs four feature maps, at strides 4, 8, 16 and 32. All backbones but PlainBackbone give those.
"""

COMPONENTS = {
    "backbone": {
        "resnet": [
            "resnet18",
            "resnet34",
            "resnet50",
            "resnet101",
            "resnet152",
            "deformable_resnet18",
            "deformable_resnet50",
        ],
        "ink": ["InkBackbone"],
        "mobilenet": ["mobilenet_v3_large"],
        "plain": ["PlainBackbone"],
        "slim": ["SlimBackbone"],
        "timm_models": ["TimmBackbone"],
    }
}
