"""Hyperparameter tuning: grid sweeps, Optuna searches, and the learning-rate and batch-size finders."""
