# distilgpt2 is fine-tuned with LoRA on shakespeare.txt under --load-root. For another file, add text.file=PATH.
# It needs the `hub` extra. Afterwards, `labrig export finetune -o adapter` writes the adapter for peft.
define:
  - name: pretrained
    class: transformers.AutoModelForCausalLM.from_pretrained
    pretrained_model_name_or_path: distilbert/distilgpt2
  - name: tokenizer
    class: transformers.AutoTokenizer.from_pretrained
    pretrained_model_name_or_path: ${pretrained.pretrained_model_name_or_path}
  - {name: lora, class: peft.LoraConfig, task_type: CAUSAL_LM, r: 8, lora_alpha: 16, fan_in_fan_out: true}
  - {name: text, class: TokenWindows, file: $load_root$/shakespeare.txt, tokenizer: ^tokenizer, length: 64}

structure:
  builder:
    model: {class: peft.get_peft_model, model: ^pretrained, peft_config: ^lora}
    call: keywords

train:
  data_loader:
    dataset: {base: text, span: [0, 0.99]}
    batch_size: 2
  accumulate: 2
  clip_norm: 1.0
  steps: 150
  scheduler:
    optimizer: AdamW
    optimizer_args: {lr: 0.002, weight_decay: 0}
    learning_rate: {class: LinearWarmup, steps: 10, origin_lr: CosineLearningRate}
  model_saver: {trainable_only: true, save_interval: 25, keep_last: 1}

validation:
  data_loaders:
    dev:
      dataset: {base: text, span: [0.99, 1]}
      batch_size: 4
  interval: 3 times

logger:
  log_interval: 10
