"""What runs: the Experiment and its settings, the Trainer, the Evaluator, schedules and checkpoints."""

COMPONENTS = {
    "settings": {
        "experiment": ["Experiment"],
        "settings": ["TrainSettings", "ValidationSettings", "EvaluationSettings", "Checkpoint"],
        "scheduler": ["OptimizerScheduler"],
        "saver": ["ModelSaver"],
        "monitor": ["EarlyStopping"],
    },
    "trainer": {"trainer": ["Trainer"]},
    "learning_rate": {
        "learning_rates": [
            "ConstantLearningRate",
            "DecayLearningRate",
            "CosineLearningRate",
            "MultiStepLR",
            "PiecewiseConstantLearningRate",
            "WarmupLR",
            "LinearWarmup",
            "ReduceOnPlateau",
            "BuiltinLearningRate",
            "BuitlinLearningRate",
        ]
    },
}
