"""The task of language models: continuing a prompt."""
