"""The output formats of `labrig predict --format`. `--help` imports this file, so it imports nothing."""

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
