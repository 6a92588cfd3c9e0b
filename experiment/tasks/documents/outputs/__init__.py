"""What `labrig predict --format` writes. `--help` imports this file, so it stays light."""

# These formats have a folder each. Only the writers that are asked for are imported, by module and class.
WRITERS = {
    "text": ("text", "TextWriter"),
    "hocr": ("hocr", "HocrWriter"),
    "alto": ("alto", "AltoWriter"),
    "label-studio": ("label_studio", "LabelStudioWriter"),
    "labelme": ("labelme", "LabelMeWriter"),
    "ppocrlabel": ("ppocrlabel", "PPOCRLabelWriter"),
}
FORMATS = ("rows", "json", *WRITERS)
