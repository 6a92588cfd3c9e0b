"""Image backbones. Each returns features at strides 4, 8, 16 and 32, whose widths are its `channels`."""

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
        "mobilenet": ["mobilenet_v3_large"],
        "slim": ["SlimBackbone"],
    }
}
