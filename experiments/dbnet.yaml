# DBNet on a deformable ResNet-18, trained as in the paper. The recipes for public benchmarks share this file.
# A recipe imports it and says where `train_data` and `test_data` are. For another model, also import a file
# from models/ after it.
define:
  - name: train_data
    class: ImageDataset
    processes:
      - class: AugmentDetectionData
        augmenter_args:
          - [Fliplr, 0.5]
          - {cls: Affine, rotate: [-10, 10]}
          - [Resize, [0.5, 3.0]]
      - {class: RandomCropData, size: [640, 640], max_tries: 10}
      - class: ColorJitter
      - class: MakeICDARData
      - class: MakeSegDetectionData
      - class: MakeBorderMap
      - {class: NormalizeImage, style: imagenet}

  - name: test_data
    class: ImageDataset
    processes:
      - class: AugmentDetectionData
        augmenter_args:
          - [Resize, {height: 736}]
        only_resize: true
        keep_ratio: true
      - class: MakeICDARData
      - {class: NormalizeImage, style: imagenet}

structure:
  builder:
    model:
      class: SegDetectorModel
      backbone: deformable_resnet18
      decoder: {class: SegDetector, in_channels: [64, 128, 256, 512], adaptive: true, k: 50}
  representer: {class: SegDetectorRepresenter, shrink_ratio: 0.4}  # This undoes training's shrinking.
  measurer: QuadMeasurer
  visualizer: SegDetectorVisualizer

train:
  data_loader: {dataset: ^train_data, batch_size: 16, num_workers: 8}
  scheduler:
    optimizer: SGD
    optimizer_args: {lr: 0.007, momentum: 0.9, weight_decay: 0.0001}
    learning_rate: DecayLearningRate
  model_saver: {save_interval: 15min, keep_last: 2}
  epochs: 1200

validation:
  data_loaders:
    test: {dataset: ^test_data, num_workers: 2}
  interval: 24 times
  visualize: true
