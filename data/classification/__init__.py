"""Images that each belong to one class."""

COMPONENTS = {"dataset": {"folders": ["ClassFolders"], "idx": ["IdxImages"]}}
