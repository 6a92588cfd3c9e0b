# A small DBNet learns to find the lines of scanned receipts (ICDAR 2019 SROIE), from scratch on a CPU.
# It reads receipts/{train,test}/{img,box} under --load-root.
define:
  - name: train_data
    class: ImageDataset
    image_dir: $load_root$/receipts/train/img
    label_dir: $load_root$/receipts/train/box
    points: 4
    cache: true  # Decoding a whole scan costs more than all other work on a sample.
    processes:
      - class: AugmentDetectionData
        augmenter_args:
          - {cls: Affine, rotate: [-2, 2]}
          - [Resize, {height: [820, 1280], width: keep-aspect-ratio}]
      - {class: RandomWindow, size: [256, 256]}
      - class: MakeICDARData
      # The paper's shrink_ratio of 0.4 leaves too little of a long, thin line.
      - {class: MakeSegDetectionData, shrink_ratio: 0.6, min_text_size: 5}
      - {class: MakeBorderMap, shrink_ratio: 0.6}
      - class: NormalizeImage

  - name: test_data
    class: ImageDataset
    image_dir: $load_root$/receipts/test/img
    label_dir: $load_root$/receipts/test/box
    points: 4
    processes:
      - class: AugmentDetectionData
        augmenter_args:
          - [Resize, {height: 1024}]
        only_resize: true
        keep_ratio: true
      - class: MakeICDARData
      - class: NormalizeImage

structure:
  builder:
    model:
      class: SegDetectorModel
      backbone: {class: SlimBackbone, channels: [16, 32, 48, 64]}
      decoder: {class: SegDetector, in_channels: [16, 32, 48, 64], inner_channels: 32, adaptive: true, k: 50}
      loss: L1BalanceCELoss
  # `shrink_ratio` is the same as in the training processes, so that regions grow back to their full size.
  representer: {class: SegDetectorRepresenter, thresh: 0.5, shrink_ratio: 0.6}
  measurer: QuadMeasurer
  visualizer: SegDetectorVisualizer

train:
  data_loader: {dataset: ^train_data, batch_size: 4}
  scheduler:
    optimizer: AdamW
    optimizer_args: {lr: 0.006}
    learning_rate: {class: LinearWarmup, steps: 50, origin_lr: CosineLearningRate}
  model_saver: {save_interval: 600, keep_last: 2}
  steps: 3600

validation:
  data_loaders:
    test: {dataset: ^test_data, batch_size: 1}
  interval: 4 times
  visualize: true
  max_pictures: 4

logger:
  log_interval: 50
