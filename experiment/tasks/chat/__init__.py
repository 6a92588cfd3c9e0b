"""The task of chat models: answering through the chat template."""
