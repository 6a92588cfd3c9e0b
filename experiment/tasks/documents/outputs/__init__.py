"""What `labrig predict --format` writes. `--help` imports this file, so it stays light."""

FORMATS = ("rows", "json", "text", "hocr", "alto", "label-studio", "labelme", "ppocrlabel")
