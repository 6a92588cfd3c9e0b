# This replaces a recipe's backbone with a deformable ResNet-50.
# Import it after a benchmark's recipe, as in: import: [icdar2015, models/resnet50]
structure:
  builder:
    model:
      backbone: {class: deformable_resnet50, strided_offsets: true}
      decoder: {in_channels: [256, 512, 1024, 2048]}
