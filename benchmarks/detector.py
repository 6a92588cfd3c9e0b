"""The ResNet-18 detector that the benchmarks of predicting and saving share."""

from pathlib import Path

import labrig

EXPERIMENT = """
import: [quickstart]
define:
  - {name: train_data, base: train_data, size: 400, processes: {1: {size: [64, 64]}}}
  - name: unseen_data
    base: unseen_data
    size: 1
    processes:
      - class: AugmentDetectionData
        augmenter_args: [[Resize, {width: 1280, height: 736}]]
        only_resize: true
      - MakeICDARData
      - NormalizeImage
structure:
  builder:
    model:
      backbone: {class: resnet18, pretrained: false}
      decoder: {in_channels: [64, 128, 256, 512], inner_channels: 256}
train:
  data_loader: {batch_size: 2}
  scheduler: {optimizer: SGD, optimizer_args: {lr: 0.007, momentum: 0.9}, learning_rate: null}
  steps: 2
validation: {enabled: false}
logger: {level: error}
"""


def train_detector(*overrides: str) -> labrig.Result:
    """Train the detector for two steps in the working directory, unless the overrides say otherwise."""
    Path("detector.yaml").write_text(EXPERIMENT)
    return labrig.load("detector.yaml", overrides).train()
