"""The document reader, which turns pages into regions and text with a detector and a recogniser.

Nothing here imports torch, though a model that is no ONNX file does when it is opened.
"""
