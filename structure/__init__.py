"""What is trained and evaluated: builders, models, losses, representers, measurers and visualizers."""

COMPONENTS = {
    "settings": {"structure": ["Structure"]},
    "builder": {"builder": ["Builder"]},
}
