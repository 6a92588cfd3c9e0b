# This is `icdar2015_fast` with a deformable ResNet-50, on all the training images.
# Like that recipe, it has never been trained to its end.
import: [icdar2015_fast.yaml, models/resnet50.yaml]

train:
  data_loader: {dataset: ^train_data}
  steps: 12000

validation: null
