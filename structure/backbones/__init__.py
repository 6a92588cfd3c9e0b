"""Image backbones. Each returns features at strides 4, 8, 16 and 32, whose widths are its `channels`."""

COMPONENTS = {
    "backbone": {
        "resnet": ["resnet18", "resnet34", "resnet50", "resnet101", "resnet152"],
        "slim": ["SlimBackbone"],
    }
}
