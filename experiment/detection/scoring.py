"""The former home of `score_files`."""

from experiment.tasks.documents.scoring import score_files

__all__ = ["score_files"]
