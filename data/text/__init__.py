"""Datasets of text: windows of a running text for language models, and tokenized rows of a table."""

COMPONENTS = {
    "dataset": {"windows": ["TextWindows"], "tokenized": ["TokenWindows"], "rows": ["tokenize_rows"]}
}
