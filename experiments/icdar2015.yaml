# DBNet learns to find words in street scenes (ICDAR 2015).
# It reads icdar2015/ under --load-root, laid out as in DB, the DBNet authors' project.
import: [dbnet.yaml]
define:
  - name: train_data
    base: train_data
    data_dir: $load_root$/icdar2015
    data_list: $load_root$/icdar2015/train_list.txt
  - name: test_data
    base: test_data
    data_dir: $load_root$/icdar2015
    data_list: $load_root$/icdar2015/test_list.txt
    processes:
      AugmentDetectionData:
        augmenter_args: [[Resize, {width: 1280, height: 736}]]
        keep_ratio: false
