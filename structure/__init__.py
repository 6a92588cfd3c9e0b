"""What is trained and judged: builders, models, losses, representers, measurers and visualizers."""

COMPONENTS = {
    "settings": {"structure": ["Structure"]},
    "builder": {"builder": ["Builder"]},
}
