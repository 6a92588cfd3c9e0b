"""Text recognition: images of single lines, each with its text."""

COMPONENTS = {
    "dataset": {
        "cropped": ["CroppedLines"],
        "dataset": ["JoinedLines"],
    },
    "process": {"wear": ["WearLine"]},
}
