# This is the most accurate detector for receipts, with a model made for printed pages. It trains from scratch on a CPU.
# Its settings were chosen on 20 receipts held out of the training set.
import: [receipts.yaml]
channels_last: true

define:
  - name: train_data
    base: train_data
    processes:
      - class: AugmentDetectionData
        augmenter_args:
          - {cls: Affine, rotate: [-2, 2]}
          - [Resize, {height: [820, 1440], width: keep-aspect-ratio}]
      - {class: RandomWindow, size: [256, 160]}
      - {class: ColorJitter, brightness: 0.15, contrast: 0.5}
      - class: MakeICDARData
      - {class: MakeSegDetectionData, shrink_ratio: 0.6, min_text_size: 3}  # Even a lone colon is labelled.
      - class: EmphasizeMask
      - class: NormalizeImage

  - name: test_data
    base: test_data
    processes:
      0: {augmenter_args: [[Resize, {height: 1280}]]}

structure:
  builder:
    model:
      backbone: {class: InkBackbone}
      decoder: {class: UNetDecoder}
      loss: BCEDiceLoss
  representer: {thresh: 0.4, box_thresh: 0.65}

train:
  data_loader: {batch_size: 6}
  scheduler:
    optimizer_args: {lr: 0.004, weight_decay: 0.05}
  steps: 6000

validation:
  interval: 1 times  # Validate only at the end, so that the test receipts do not choose the checkpoint.
