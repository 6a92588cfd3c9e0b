# DINOv2 is fine-tuned on the digits of digits.yaml: first its new head, then its top layers too, then all layers.
# It needs the `hub` and `torchmetrics` extras, and reads mnist/ under --load-root.
define:
  - name: pretrained
    class: transformers.AutoModelForImageClassification.from_pretrained
    pretrained_model_name_or_path: facebook/dinov2-small
    num_labels: 10

  - name: digits
    class: IdxImages
    images: $load_root$/mnist/t10k-images-idx3-ubyte.gz
    labels: $load_root$/mnist/t10k-labels-idx1-ubyte.gz
    processes:
      - {class: ResizeToFill, size: [56, 56]}
      - {class: NormalizeImage, style: imagenet}
  - {name: split, class: SplitDataset, dataset: ^digits, held_out: 0.05}

  - {name: metric, task: multiclass, num_classes: "${pretrained.num_labels}"}

structure:
  builder:
    model: ^pretrained
    call: keywords
    inputs: {pixel_values: image, labels: label}
  measurer:
    class: torchmetrics.MetricCollection
    metrics:
      accuracy: {base: metric, class: torchmetrics.Accuracy}
      f1: {base: metric, class: torchmetrics.F1Score, average: none}

train:
  data_loader:
    dataset: {base: split, part: rest}
    batch_size: 16
  steps: 200
  clip_norm: 1.0
  frozen: [dinov2]
  unfreeze:
    dinov2.encoder.layer.1[01]: 30
    dinov2: 60
  scheduler:
    optimizer: AdamW
    optimizer_args: {lr: 0.002}
    parameter_groups: {dinov2: {lr: 3e-5}}
    learning_rate: {class: transformers.get_cosine_schedule_with_warmup, num_warmup_steps: 10}
  model_saver: {trainable_only: true, monitor: accuracy, save_interval: 40, keep_last: 1}

validation:
  data_loaders:
    held_out:
      dataset: {base: split, part: held_out}
      batch_size: 50
  interval: 50

logger:
  log_interval: 20
