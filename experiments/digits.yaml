# A small convolutional network learns to classify MNIST's 10,000 test digits, of which 2,000 are held out.
# It reads mnist/ under --load-root. If you have a folder of images for each class, see image_folders.yaml.
define:
  - name: digits
    class: IdxImages
    images: $load_root$/mnist/t10k-images-idx3-ubyte.gz
    labels: $load_root$/mnist/t10k-labels-idx1-ubyte.gz
    processes: [NormalizeImage]

  - name: train_data
    class: SplitDataset
    part: rest
    held_out: 0.2
    dataset:
      base: digits
      processes:
        - {class: JitterGeometry, rotate: 10, scale: 0.1, shift: 0.08}
        - NormalizeImage

  - {name: held_out_data, class: SplitDataset, part: held_out, held_out: 0.2, dataset: ^digits}

structure:
  builder:
    model: {class: ClassifierModel, backbone: PlainBackbone, classes: 10}
  measurer: ClassifierMeasurer
  visualizer: ClassifierVisualizer

train:
  data_loader: {dataset: ^train_data, batch_size: 64}
  scheduler:
    optimizer: AdamW
    optimizer_args: {lr: 0.005}
    learning_rate: {class: LinearWarmup, steps: 50, origin_lr: CosineLearningRate}
  model_saver: {save_interval: 1 epoch, keep_last: 1}
  epochs: 6

validation:
  data_loaders:
    held_out: {dataset: ^held_out_data, batch_size: 100}
  interval: 1 epoch
  visualize: true
  max_pictures: 16

logger:
  log_interval: 25
