import: [base.yaml]
train:
  data_loader:
    class: MixedLoaders
    loaders:
      sampled: {dataset: {class: Points, size: 8}, batch_size: 4, sampler: RandomSampler}
      stream: {dataset: {class: Stream, size: 8}, batch_size: 4}
      split: {dataset: {class: WorkerStream, size: 12}, batch_size: 2, num_workers: 2}
    weights: {sampled: 1, stream: 2, split: 1}
