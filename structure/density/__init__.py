"""Models that draw points in the plane, judged against a known density.

Their batch is a number of points, and their prediction a dict with those `points`.
"""

COMPONENTS = {
    "density": {"densities": ["SineRidge", "GaussianRing"]},
    "model": {"flow": ["CouplingFlow"]},
    "measurer": {"measurers": ["SampleSizeMeasurer", "ModeMeasurer"]},
    "visualizer": {"visualizer": ["DensityVisualizer"]},
}
