# DBNet++ on ResNet-50. Import this after a benchmark's recipe: import: [icdar2015, models/dbnetpp]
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
