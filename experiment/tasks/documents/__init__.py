"""The document reader, which turns pages into regions and text with a detector and a recogniser.

Nothing here imports torch, though opening a model other than an ONNX file does.
"""
