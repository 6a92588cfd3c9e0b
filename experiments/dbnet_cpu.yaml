# The receipts recipe's small DBNet, for your own pages: import this and say where the two datasets are.
import: [receipts.yaml]
define:
  - {name: train_data, base: train_data, image_dir: null, label_dir: null, points: null, cache: false}
  - {name: test_data, base: test_data, image_dir: null, label_dir: null, points: null}
