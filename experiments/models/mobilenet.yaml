# MobileNetV3-large, from random weights. Import this after a benchmark's recipe: import: [icdar2015, models/mobilenet]
structure:
  builder:
    model:
      backbone: mobilenet_v3_large
      decoder: {in_channels: [24, 40, 112, 960]}
