"""Opening, running and exporting a trained model, for any task."""
