# LoRA on a Llama with the shape of SmolLM2-135M and random weights, for benchmarks `lora` and `compiling`.
define:
  - name: llama
    class: transformers.AutoConfig.for_model
    model_type: llama
    vocab_size: 49152
    hidden_size: 576
    intermediate_size: 1536
    num_hidden_layers: 30
    num_attention_heads: 9
    num_key_value_heads: 3
    tie_word_embeddings: true
  - {name: texts, class: benchmarks.lora.PaddedTexts, length: 512, vocabulary: "${llama.vocab_size}"}

precision: bf16

structure:
  builder:
    model:
      class: peft.get_peft_model
      model: {class: transformers.AutoModelForCausalLM.from_config, config: ^llama}
      peft_config: {class: peft.LoraConfig, task_type: CAUSAL_LM, r: 16, target_modules: all-linear}
    call: keywords

train:
  data_loader: {dataset: ^texts, batch_size: 8}
  clip_norm: 1.0
  steps: 3
  scheduler:
    optimizer: AdamW
    optimizer_args: {lr: 0.0001, weight_decay: 0}
  model_saver: {trainable_only: true}
