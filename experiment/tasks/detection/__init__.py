"""The task of text detection: opening a detector, exporting it, and scoring its regions."""

TASK_NAME = "detection"
