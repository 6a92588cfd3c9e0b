"""Text recognition after training: reading lines, and exporting."""

KEY = "labrig_recognizer"  # in an exported ONNX file's metadata, for a JSON object
