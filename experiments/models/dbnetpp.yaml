# This replaces a recipe's model with DBNet++ on a deformable ResNet-50.
# Import it after a benchmark's recipe, as in: import: [icdar2015, models/dbnetpp]
import: [resnet50.yaml]
structure:
  builder:
    model:
      decoder:
        class: SegSpatialScaleDetector
        in_channels: [256, 512, 1024, 2048]
        attention_type: scale_channel_spatial
        adaptive: true
        k: 50
