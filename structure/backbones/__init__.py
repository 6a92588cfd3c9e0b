"""Image backbones. Each returns a list of features, whose widths are its `channels`.

Detection needs four, at strides 4, 8, 16 and 32, which all but PlainBackbone give.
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
    }
}
