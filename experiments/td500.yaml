# Long, tilted lines (MSRA-TD500), in the benchmark's own folders and format under --load-root.
import: [dbnet.yaml]
define:
  - {name: train_data, base: train_data, image_dir: $load_root$/MSRA-TD500/train}
  - {name: test_data, base: test_data, image_dir: $load_root$/MSRA-TD500/test}
