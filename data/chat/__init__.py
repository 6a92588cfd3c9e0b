"""Datasets for fine-tuning a chat model: conversations, and pairs of a better and a worse answer."""

COMPONENTS = {"dataset": {"datasets": ["Conversations", "Preferences"]}}
