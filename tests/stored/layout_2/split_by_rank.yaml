import: [base.yaml]
train:
  data_loader: {dataset: {class: RankStream, size: 20}}
