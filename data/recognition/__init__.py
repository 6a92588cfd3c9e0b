"""Text recognition: images of single lines, each with its text."""

COMPONENTS = {
    "dataset": {
        "cropped": ["CroppedLines"],
        "listed": ["ListedLines"],
        "rendered": ["RenderedLines"],
    },
    "process": {"wear": ["WearLine"]},
}
