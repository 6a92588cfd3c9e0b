# Trial 0, with dev/loss 0.6938.
import:
- ../../base.yaml
train:
  scheduler:
    optimizer_args:
      lr: 0.05402
name: search_best
