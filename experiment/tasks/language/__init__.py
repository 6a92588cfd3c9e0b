"""The task of language models: going on from a prompt."""
