# @package _global_
# LoRA on distilgpt2, with packed documents. For your own, add dataset=tokens dataset.root=PATH.
# Another kind of model needs other layers, such as model.lora.target_modules=all-linear.
defaults:
  - override /dataset: python_prose
  - override /model: huggingface
  - override /task: causal_lm
  - override /optimizer: adamw
  - override /schedule: by_batches
dataset:
  tokenizer: ${model.name}
  context: 128
  packing: documents
  too_long: split
model:
  lora: {r: 8, lora_alpha: 16, target_modules: [c_attn], fan_in_fan_out: true}
task:
  prompts: ["A class definition"]
checkpoint:
  only_trained: true
batch_size: 4
optimizer:
  lr: 2e-3
schedule:
  length: 100batches
  validate_first: true
launch:
  max_gpus: 1
