# DBNet learns to find long, tilted lines of text (MSRA-TD500).
# It reads MSRA-TD500/ under --load-root, in the benchmark's own folders and format.
import: [dbnet.yaml]
define:
  - {name: train_data, base: train_data, image_dir: $load_root$/MSRA-TD500/train}
  - {name: test_data, base: test_data, image_dir: $load_root$/MSRA-TD500/test}
