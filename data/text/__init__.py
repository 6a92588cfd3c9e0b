"""Running text, for language models."""

COMPONENTS = {"dataset": {"windows": ["TextWindows"], "tokenized": ["TokenWindows"]}}
