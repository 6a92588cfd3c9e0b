"""The former home of `score_files`."""
