# DBNet learns to find curved text (Total-Text).
# It reads total_text/ under --load-root, laid out as in DB, the DBNet authors' project.
import: [dbnet.yaml]
define:
  - name: train_data
    base: train_data
    data_dir: $load_root$/total_text
    data_list: $load_root$/total_text/train_list.txt
  - name: test_data
    base: test_data
    data_dir: $load_root$/total_text
    data_list: $load_root$/total_text/test_list.txt
    processes:
      AugmentDetectionData:
        augmenter_args: [[Resize, {height: 800}]]

structure:
  representer: {polygon: true}
