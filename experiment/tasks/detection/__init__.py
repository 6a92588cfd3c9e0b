"""Text detection after training: predicting, exporting and scoring result files."""
