import: [finished.yaml]
train: {ema: 0.9}
