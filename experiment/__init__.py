"""The code that runs an experiment.

docs/architecture.md has a map of this package's folders, which import each other without cycles.
"""

COMPONENTS = {
    "settings": {
        "experiment": ["Experiment"],
        "training.settings": ["TrainSettings"],
        "training.stopping": ["EarlyStopping"],
        "evaluation.settings": ["ValidationSettings", "EvaluationSettings"],
        "checkpoints.settings": ["Checkpoint", "ModelSaver"],
        "optim.settings": ["OptimizerScheduler", "OptimizerPart"],
    },
    "trainer": {"training.trainer": ["Trainer"]},
    "learning_rate": {
        "optim.learning_rates": [
            "ConstantLearningRate",
            "DecayLearningRate",
            "CosineLearningRate",
            "MultiStepLR",
            "PiecewiseConstantLearningRate",
            "WarmupLR",
            "LinearWarmup",
            "ReduceOnPlateau",
        ],
        "optim.db_learning_rate": ["BuiltinLearningRate", "BuitlinLearningRate"],
    },
}
