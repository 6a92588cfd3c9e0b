"""A package for each built-in task, and the document reader, which combines detection and recognition."""
