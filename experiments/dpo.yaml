# A chat model learns to prefer each row's `chosen` answer to its `rejected` one, by DPO.
#   labrig train dpo inputs.model=workspace/sft/version_0 inputs.train=pairs.jsonl inputs.dev=dev_pairs.jsonl
# It takes the overrides of the recipe `sft`. The reference is the model that `inputs.model` names.
import: [sft.yaml]

define:
  - {name: adapted, adapter: ^lora, lr: 1.0e-5}
  - {name: full, adapter: null, lr: 1.0e-6}
  - {name: chats, class: Preferences, source: "${inputs.train}", tokenizer: ^tokenizer, min_rows: 128}

structure:
  builder: {class: PreferenceBuilder, model: ^pretrained, adapter: "${inputs.tuning.adapter}", beta: 0.1}

train:
  epochs: 1
