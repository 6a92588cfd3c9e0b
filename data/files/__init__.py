"""Reading the files that datasets are made of: text, images and documents."""
