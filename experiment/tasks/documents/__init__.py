"""What real documents need beyond one pass of a detector. Nothing here imports torch."""
