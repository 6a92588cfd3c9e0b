# This is `icdar2015_fast` with a ConvNeXt-T, on all the training images. It needs `pip install timm`.
# The representer's settings were chosen in a run that held a tenth of those images out.
import: [icdar2015_fast.yaml, models/convnext.yaml]
define:
  - name: test_data
    base: test_data
    processes:
      AugmentDetectionData:
        augmenter_args: [[Resize, {height: 1280}]]

structure:
  representer: {shrink_ratio: 0.4}

train:
  data_loader: {dataset: ^train_data}
  scheduler:
    optimizer_args: {lr: 0.0015, weight_decay: 0.05}
    parameter_groups:
      "*.conv2_offset": null
      backbone: {lr: 0.0003}
  steps: 8500

validation: null  # The test images are scored once, with the final weights, and so choose nothing.
