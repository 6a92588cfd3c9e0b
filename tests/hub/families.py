"""Tiny random models of transformers' families, each with a few samples of its kind of data.

A family is written to the folder `base`, as a download would be, and its samples to `samples.pt`.
"""

from collections.abc import Callable
from dataclasses import dataclass, field

import torch

WORDS = 40
PAD, START, END = 0, 1, 2
LENGTH = 8
SAMPLE_COUNT = 12
CLASSES = ["red", "green", "blue"]
TOKENS = {"vocab_size": WORDS, "pad_token_id": PAD, "bos_token_id": START, "eos_token_id": END}
LAYERS = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
DECODER = TOKENS | LAYERS | {"num_key_value_heads": 1}
SEQ2SEQ = TOKENS | {"d_model": 32, "decoder_start_token_id": START}
SEQ2SEQ |= {
    f"{side}_{name}": value
    for side in ("encoder", "decoder")
    for name, value in {"layers": 1, "attention_heads": 2, "ffn_dim": 64}.items()
}
CLASSIFIER = {"num_labels": len(CLASSES)}


def text(index):
    """A padded text, whose length differs from that of its neighbours."""
    mask = torch.arange(LENGTH) < 3 + index * 2 % (LENGTH - 2)
    return {"input_ids": torch.randint(3, WORDS, (LENGTH,)) * mask, "attention_mask": mask.long()}


def target(index):
    sample = text(index + 1)
    return sample["input_ids"].masked_fill(sample["attention_mask"] == 0, -100)


def continued_text(index):
    sample = text(index)
    labels = sample["input_ids"].masked_fill(sample["attention_mask"] == 0, -100)
    labels[0] = -100  # It is no target, but the Trainer would count it for some models.
    return sample | {"labels": labels}


def masked_text(index):
    sample = continued_text(index)
    return sample | {"input_ids": sample["input_ids"].index_fill(0, torch.tensor(1), 3)}


def translated_text(index):
    return text(index) | {"labels": target(index)}


def classified_text(index):
    return text(index) | {"labels": torch.tensor(index % 3)}


def tagged_text(index):
    sample = text(index)
    return sample | {"labels": torch.randint(3, (LENGTH,)).masked_fill(sample["attention_mask"] == 0, -100)}


def question(index):
    return text(index) | {"start_positions": torch.tensor(index % 2), "end_positions": torch.tensor(2)}


def classified_image(index):
    return {"pixel_values": torch.randn(3, 16, 16), "labels": torch.tensor(index % 3)}


def segmented_image(index):
    return {"pixel_values": torch.randn(3, 16, 16), "labels": torch.randint(3, (16, 16))}


def transcribed_spectrogram(index):
    return {"input_features": torch.randn(8, 20), "labels": target(index)}


def transcribed_sound(index):
    return {"input_values": torch.randn(400), "labels": target(index)}


@dataclass
class Family:
    """A kind of model.

    Args:
        head: The end of the name of its `AutoModelFor…` class.
        task_type: peft's name for its task, if it has one.
        targets: The modules that get LoRA's adapters.
        preprocessor: The class that prepares its inputs, unless that is a tokenizer.
        is_quantizable: Whether it has linear layers for bitsandbytes, besides its head.
    """

    head: str
    sample: Callable[[int], dict]
    settings: dict
    task_type: str | None
    targets: list[str] | str = field(default_factory=lambda: ["q_proj", "v_proj"])
    preprocessor: str | None = None
    is_quantizable: bool = True
    lora: dict = field(default_factory=dict)

    @property
    def has_classes(self):
        return "num_labels" in self.settings


def decoder(settings, **options):
    return Family("CausalLM", continued_text, settings, "CAUSAL_LM", **options)


def vision(
    settings, targets, head="ImageClassification", sample=classified_image, saved="classifier", **options
):
    lora = {"modules_to_save": [saved]}
    return Family(
        head, sample, settings | CLASSIFIER, None, targets, "ViTImageProcessor", lora=lora, **options
    )


ATTENTION = r".*\.(query|value|q_proj|v_proj)"  # These names depend on the version of transformers.
FAMILIES = {
    "gpt2": decoder(
        TOKENS | {"n_embd": 32, "n_layer": 1, "n_head": 2}, targets=["c_attn"], lora={"fan_in_fan_out": True}
    ),
    "llama": decoder(DECODER),
    "qwen3": decoder(DECODER | {"head_dim": 16}),
    "gemma2": decoder(DECODER | {"head_dim": 16}),
    "mixtral": decoder(DECODER | {"num_local_experts": 4, "router_aux_loss_coef": 0.0}),
    "t5": Family(
        "Seq2SeqLM",
        translated_text,
        TOKENS
        | {
            "d_model": 32,
            "d_kv": 16,
            "d_ff": 64,
            "num_layers": 1,
            "num_heads": 2,
            "decoder_start_token_id": PAD,
        },
        "SEQ_2_SEQ_LM",
        ["q", "v"],
    ),
    "bart": Family("Seq2SeqLM", translated_text, SEQ2SEQ, "SEQ_2_SEQ_LM"),
    "bert": Family(
        "SequenceClassification", classified_text, TOKENS | LAYERS | CLASSIFIER, "SEQ_CLS", ["query", "value"]
    ),
    "roberta": Family(
        "TokenClassification", tagged_text, TOKENS | LAYERS | CLASSIFIER, "TOKEN_CLS", ["query", "value"]
    ),
    "distilbert": Family(
        "QuestionAnswering",
        question,
        TOKENS | {"dim": 32, "hidden_dim": 64, "n_layers": 1, "n_heads": 2},
        "QUESTION_ANS",
        ["q_lin", "v_lin"],
    ),
    "electra": Family(
        "MaskedLM", masked_text, TOKENS | LAYERS | {"embedding_size": 32}, None, ["query", "value"]
    ),
    "vit": vision(LAYERS | {"image_size": 16, "patch_size": 8}, ATTENTION),
    "resnet": vision(
        {"embedding_size": 8, "hidden_sizes": [8], "depths": [1], "layer_type": "basic"},
        ["convolution"],
        is_quantizable=False,
    ),
    "segformer": vision(
        {"num_encoder_blocks": 1, "depths": [1], "sr_ratios": [1], "hidden_sizes": [32], "patch_sizes": [3]}
        | {"strides": [2], "num_attention_heads": [2], "mlp_ratios": [2], "decoder_hidden_size": 32},
        ATTENTION,
        "SemanticSegmentation",
        segmented_image,
    ),
    "whisper": Family(
        "SpeechSeq2Seq",
        transcribed_spectrogram,
        SEQ2SEQ | {"num_mel_bins": 8, "max_source_positions": 10, "begin_suppress_tokens": None},
        None,
        preprocessor="WhisperFeatureExtractor",
    ),
    "wav2vec2": Family(
        "CTC",
        transcribed_sound,
        TOKENS
        | LAYERS
        | {"conv_dim": [32], "conv_stride": [20], "conv_kernel": [20], "ctc_loss_reduction": "mean"}
        | {"num_conv_pos_embeddings": 4, "num_conv_pos_embedding_groups": 2, "apply_spec_augment": False},
        None,
        preprocessor="Wav2Vec2FeatureExtractor",
    ),
}


def save_family(name):
    """Write the family's model, without dropout so that two training loops can agree, and its samples."""
    import tokenizers
    import transformers

    family = FAMILIES[name]
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(name, **family.settings)
    for key, value in config.to_dict().items():
        if "drop" in key and isinstance(value, float):
            setattr(config, key, 0.0)
    getattr(transformers, f"AutoModelFor{family.head}").from_config(config).save_pretrained("base")
    if family.preprocessor:
        getattr(transformers, family.preprocessor)().save_pretrained("base")
    else:
        vocabulary = {f"w{number}": number for number in range(WORDS)}
        words = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, "w3"))
        words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
        transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="w0").save_pretrained("base")
    torch.save([family.sample(index) for index in range(SAMPLE_COUNT)], "samples.pt")
