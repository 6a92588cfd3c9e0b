import: [quickstart]
device: cpu
define:
  - {name: unseen_data, base: unseen_data, size: 4}
structure:
  builder:
    model:
      backbone: {channels: [8, 4, 4, 4]}
      decoder: {in_channels: [8, 4, 4, 4], inner_channels: 16}
  representer: {thresh: 0.4, box_thresh: 0.5}
train: {epochs: 2}
validation: {visualize: false}
