"""Generative models that sample 2D points, evaluated against a known density.

Such a model's batch is the number of points to sample, and its prediction is a dict with those `points`.
"""

COMPONENTS = {
    "density": {"densities": ["SineRidge", "GaussianRing"]},
    "model": {"flow": ["CouplingFlow"]},
    "measurer": {"measurers": ["SampleSizeMeasurer", "ModeMeasurer"]},
    "visualizer": {"visualizer": ["DensityVisualizer"]},
}
