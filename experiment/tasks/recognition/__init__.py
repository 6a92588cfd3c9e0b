"""The task of text recognition: opening a recogniser, reading lines with it, and exporting it."""

TASK_NAME = "recognition"
RECOGNIZER_ENTRY = "labrig_recognizer"  # This entry of an exported ONNX file's metadata holds a JSON object.
