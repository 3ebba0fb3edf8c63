# @package _global_
# Chat fine-tuning, with a loss on the assistant's turns. Set dataset.root, or dataset.name for the Hub.
# For LoRA, add 'model.lora={r:16,lora_alpha:32,target_modules:all-linear}' optimizer.lr=2e-4
defaults:
  - override /dataset: tokens
  - override /model: huggingface
  - override /task: causal_lm
  - override /optimizer: adamw
dataset:
  tokenizer: ${model.name}
  messages_column: auto
  packing: documents
  context: 2048
  default_val_fraction: 0.05  # unless the data has a validation split of its own
model:
  name: HuggingFaceTB/SmolLM2-135M-Instruct
task:
  as_chat: true
checkpoint:
  only_trained: true
batch_size: 8  # rows, each packed with whole conversations
micro_batch_size: 1
clip_grad_norm: 1.0
param_groups:
  decay_norms_and_biases: false
optimizer:
  lr: 2e-5
schedule:
  length: 1epoch
  validate_first: true
