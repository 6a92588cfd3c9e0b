"""`labrig find thresholds`: choosing the image size and the thresholds of a trained text detector."""
