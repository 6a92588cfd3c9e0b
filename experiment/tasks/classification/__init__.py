"""The task of image classification: predicting from image files."""
