"""Language models over the bytes of UTF-8 text."""

COMPONENTS = {
    "model": {"model": ["ByteTransformer"]},
    "measurer": {"measurer": ["LanguageMeasurer"]},
    "visualizer": {"visualizer": ["LanguageVisualizer"]},
}
