# DBNet trains on ICDAR 2015 in about half an hour on two cores.
# It uses a pretrained ResNet-18, a narrow decoder and small crops.
import: [icdar2015.yaml]
define:
  - name: train_data
    base: train_data
    processes:
      AugmentDetectionData:
        augmenter_args:
          - {cls: Affine, rotate: [-10, 10]}
          - [Resize, [0.7, 1.5]]
      RandomCropData: {class: RandomWindow, size: [256, 192], on_text: 0.8}

structure:
  builder:
    model:
      backbone: resnet18
      decoder: {inner_channels: 64}
  # After so short a run, the model's probabilities are still low. These thresholds were chosen on training images.
  representer: {thresh: 0.4, box_thresh: 0.5}

train:
  data_loader: {batch_size: 6, num_workers: 0}
  frozen: [backbone.conv1, backbone.bn1]
  scheduler:
    optimizer: AdamW
    optimizer_args: {lr: 0.004, fused: true}
    parameter_groups:
      backbone: {lr: 0.0006}
    learning_rate: {class: LinearWarmup, steps: 50, origin_lr: CosineLearningRate}
  model_saver: {save_interval: 200}
  steps: 1600

validation:
  data_loaders:
    test: {num_workers: 0}
  interval: 1 times

logger:
  log_interval: 50
