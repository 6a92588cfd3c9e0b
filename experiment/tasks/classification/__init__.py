"""Image classification after training: predicting from image files."""
