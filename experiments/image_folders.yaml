# A pretrained ResNet-18 is fine-tuned on your own classes, in images/train/<class>/ and images/val/<class>/ under
# --load-root. Give the number of classes, as in: labrig train image_folders --load-root DIR model.classes=5
define:
  - name: model
    class: ClassifierModel
    backbone: {class: resnet18, pretrained: true}
    classes: 2

  - name: train_data
    class: ClassFolders
    folder: $load_root$/images/train
    processes:
      - {class: ResizeToFill, size: [128, 128]}
      - {class: JitterGeometry, rotate: 10, scale: 0.15, shift: 0.05}
      - {class: NormalizeImage, style: imagenet}

  - name: val_data
    class: ClassFolders
    folder: $load_root$/images/val
    processes:
      - {class: ResizeToFill, size: [128, 128]}
      - {class: NormalizeImage, style: imagenet}

structure:
  builder: {model: ^model}
  measurer: ClassifierMeasurer
  visualizer: ClassifierVisualizer

train:
  data_loader: {dataset: ^train_data, batch_size: 16}
  scheduler:
    optimizer: AdamW
    optimizer_args: {lr: 0.001}
    learning_rate: {class: LinearWarmup, steps: 20, origin_lr: CosineLearningRate}
  model_saver: {save_interval: 100, keep_last: 1}
  steps: 300

validation:
  data_loaders:
    val: {dataset: ^val_data, batch_size: 32}
  interval: 3 times
  visualize: true
  max_pictures: 16

logger:
  log_interval: 10
