define:
  - {name: pretrained, class: transformers.AutoModelForCausalLM.from_pretrained, pretrained_model_name_or_path: gpt}
  - {name: tokenizer, class: transformers.AutoTokenizer.from_pretrained, pretrained_model_name_or_path: gpt}
  - {name: text, class: TokenWindows, file: text.txt, tokenizer: ^tokenizer, length: 8}
structure:
  builder:
    model:
      class: peft.get_peft_model
      model: ^pretrained
      peft_config: {class: peft.LoraConfig, task_type: CAUSAL_LM, r: 2, fan_in_fan_out: true}
    call: keywords
train:
  data_loader: {dataset: ^text, batch_size: 4}
  scheduler: {optimizer: Adam, optimizer_args: {lr: 0.05}}
  model_saver: {trainable_only: true}
  steps: 20
validation: {data_loaders: {dev: {dataset: ^text, batch_size: 4}}}
