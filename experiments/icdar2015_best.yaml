# ICDAR 2015 with a deformable ResNet-50, from ImageNet weights alone. It trains on all the training images,
# and keeps the test size and the thresholds that icdar2015_fast chose on its held-out ones.
import: [icdar2015_fast.yaml, models/resnet50.yaml]

train:
  data_loader: {dataset: ^train_data}
  steps: 12000

validation: null
