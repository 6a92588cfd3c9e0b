# The small DBNet of the `receipts` recipe, for your own pages.
# Import this file, and say where `train_data` and `test_data` are.
import: [receipts.yaml]
define:
  - {name: train_data, base: train_data, image_dir: null, label_dir: null, points: null, cache: false}
  - {name: test_data, base: test_data, image_dir: null, label_dir: null, points: null}
