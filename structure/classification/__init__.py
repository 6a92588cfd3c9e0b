"""Image classification."""

COMPONENTS = {
    "model": {"model": ["ClassifierModel"]},
    "measurer": {"measurer": ["ClassifierMeasurer"]},
    "visualizer": {"visualizer": ["ClassifierVisualizer"]},
}
