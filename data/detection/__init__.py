"""Text detection: images with polygon labels, their augmentation and DBNet's targets."""

COMPONENTS = {
    "dataset": {"dataset": ["ImageDataset"], "rendered": ["RenderedWords"]},
    "process": {
        "augment": ["AugmentDetectionData"],
        "crop": ["RandomCropData", "RandomWindow"],
        "emphasis": ["EmphasizeMask"],
        "sample": ["MakeICDARData"],
        "targets": ["MakeSegDetectionData", "MakeBorderMap"],
    },
    "augmenter": {
        "augmenters": ["Fliplr", "Flipud", "Rot90", "Affine", "Resize", "ShortSide", "GaussianBlur"]
    },
    "collator": {"collation": ["ICDARCollectFN"]},
}
