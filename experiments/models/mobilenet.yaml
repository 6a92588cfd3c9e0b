# This replaces a recipe's backbone with MobileNetV3-large, which starts from random weights.
# Import it after a benchmark's recipe, as in: import: [icdar2015, models/mobilenet]
structure:
  builder:
    model:
      backbone: mobilenet_v3_large
      decoder: {in_channels: [24, 40, 112, 960]}
