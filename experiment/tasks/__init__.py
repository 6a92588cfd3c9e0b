"""A folder for each built-in task, and the document reader above detection and recognition."""
