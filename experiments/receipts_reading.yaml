# A small CTC recogniser learns to read the lines of scanned receipts (ICDAR 2019 SROIE), from scratch on a CPU.
# It reads receipts/{train,test}/{img,box} under --load-root, as `receipts` does.
# Its settings were chosen on 20 receipts held out of the training set.
channels_last: true

define:
  - name: train_pages
    class: ImageDataset
    image_dir: $load_root$/receipts/train/img
    label_dir: $load_root$/receipts/train/box
    points: 4

  - name: test_pages
    class: ImageDataset
    image_dir: $load_root$/receipts/test/img
    label_dir: $load_root$/receipts/test/box
    points: 4

  - {name: real_lines, class: CroppedLines, dataset: ^train_pages, jitter: 0.2, processes: [WearLine]}

  # These lines show the same words in another typeface, and in the lower case that few receipts have.
  - name: rendered_lines
    class: RenderedLines
    size: 700
    texts_of: ^real_lines
    any_case: true  # The receipts' labels are all in capitals.
    made_up: 0.05
    processes: [WearLine]

  - {name: train_data, class: JoinedDataset, datasets: [^real_lines, ^rendered_lines]}
  - {name: test_data, class: CroppedLines, dataset: ^test_pages}

structure:
  builder:
    model: {class: CTCRecognizer}
  representer: CTCRepresenter
  measurer: RecognitionMeasurer
  visualizer: RecognitionVisualizer

train:
  data_loader:
    dataset: ^train_data
    batch_sampler: {class: LengthBatches, max_tokens: 3072}  # A token here is a column of pixels.
  scheduler:
    optimizer: AdamW
    optimizer_args: {lr: 0.003, weight_decay: 0.05}
    learning_rate: {class: LinearWarmup, steps: 100, origin_lr: CosineLearningRate}
  clip_norm: 2.0
  model_saver: {save_interval: 1000, keep_last: 2}
  steps: 6000

validation:
  data_loaders:
    test:
      dataset: ^test_data
      batch_sampler: {class: LengthBatches, max_tokens: 8192}
  interval: 1 times  # Validate only at the end, so that the test receipts do not choose the checkpoint.
  visualize: true
  max_pictures: 24

logger:
  log_interval: 200
