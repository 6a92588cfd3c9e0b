# The paper's ResNet-18 DBNet trains on ICDAR 2015 with a short schedule for one GPU, from ImageNet weights alone.
# A tenth of the training images is held out. The test height and the representer's settings were chosen on those.
import: [dbnet.yaml]
define:
  - name: train_data
    base: train_data
    image_dir: $load_root$/icdar2015/train_images
    label_dir: $load_root$/icdar2015/train_gts
    cache: true
    processes:
      - class: AugmentDetectionData
        augmenter_args:
          - [Fliplr, 0.5]
          - [Resize, {width: [1050, 1560]}]
          - {cls: Affine, rotate: [-12, 12], shear: [-8, 8]}
          - [Resize, [0.7, 2.3]]
      - {class: RandomWindow, size: [640, 640], on_text: 0.75}
      - class: MakeICDARData
      - class: MakeSegDetectionData
      - class: MakeBorderMap
      - {class: NormalizeImage, style: imagenet}

  - name: test_data
    base: test_data
    image_dir: $load_root$/icdar2015/test_images
    label_dir: $load_root$/icdar2015/test_gts
    processes:
      AugmentDetectionData:
        augmenter_args: [[Resize, {height: 1152}]]

  - name: unchanged_train_data
    base: test_data
    image_dir: $load_root$/icdar2015/train_images
    label_dir: $load_root$/icdar2015/train_gts

structure:
  representer: {grow_ratio: 1.5, thresh: 0.5, box_thresh: 0.6}

precision: bf16
channels_last: true

train:
  data_loader:
    dataset: {class: SplitDataset, dataset: ^train_data, part: rest}
    num_workers: 12
  device_processes:
    - {class: BatchColorJitter, brightness: 0.35, contrast: 0.3, saturation: 0.5, hue: 0.1}
  compile: true
  cuda_graph: true
  scheduler:
    optimizer: AdamW
    optimizer_args: {lr: 0.002, weight_decay: 0.02}
    parameter_groups:
      "*.conv2_offset": {lr: 0.0001}
      backbone: {lr: 0.003}  # timm's weights are about ten times as large as torchvision's.
    learning_rate: {class: LinearWarmup, steps: 300, origin_lr: CosineLearningRate}
  clip_norm: 10
  ema: 0.998
  steps: 10000

validation:
  data_loaders:
    test: null
    held_out:
      dataset: {class: SplitDataset, dataset: ^unchanged_train_data, part: held_out}
      num_workers: 4
  interval: 1 times

evaluation:
  data_loaders:
    test: {dataset: ^test_data, num_workers: 4}

logger:
  log_interval: 200
