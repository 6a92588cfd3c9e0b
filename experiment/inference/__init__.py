"""Finding and loading a trained model, for any task."""
