"""Fine-tuning a chat model of transformers on conversations, and on preferences between answers."""

COMPONENTS = {
    "builder": {"builder": ["ChatBuilder", "PreferenceBuilder"]},
    "model": {"builder": ["quantized_to"]},
}
