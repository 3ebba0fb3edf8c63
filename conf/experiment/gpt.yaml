# @package _global_
# A small GPT on bytes: mostly prose at first, then mostly code, with a batch that grows.
defaults:
  - override /dataset: null
  - override /model: huggingface
  - override /task: causal_lm
  - override /sampler: mixture
  - override /optimizer: adamw
  - override /lr: wsd
  - override /schedule: by_batches
dataset:
  train:
    _target_: evenstep.sources.Parts
    prose: &rows
      _target_: evenstep.sources.tokens
      tokenizer: bytes
      context: 64
      documents: &texts {_target_: evenstep_lab.python_texts.python_texts, kind: prose, split: train}
    code: {<<: *rows, documents: {<<: *texts, kind: code}}
  extra_val:
    prose: {<<: *rows, documents: {<<: *texts, split: val}}
    code: {<<: *rows, documents: {<<: *texts, kind: code, split: val}}
model:
  name: llama
  pretrained: false
  tokenizer: bytes
  config:
    vocab_size: ${data:vocabulary_size}
    hidden_size: 96
    intermediate_size: 256
    num_hidden_layers: 2
    num_attention_heads: 4
task:
  tokenizer: bytes
  prompts: ["def __init__(self", "The "]
batch_size: 32
batch_ramp:
  - {until: 200_000tokens, batch_size: 8}
  - {until: 600_000tokens, batch_size: 16}
sampler:
  stages:
    - {until: 1_000_000tokens, shares: {prose: 0.7, code: 0.3}}
  shares: {prose: 0.3, code: 0.7}
best:
  metric: val/code/loss
clip_grad_norm: 1.0
optimizer:
  lr: 4e-3
loader:
  workers: 0
schedule:
  length: 2_000_000tokens
  validate_every: 500_000tokens
  checkpoint_every: 500_000tokens
launch:
  max_gpus: 1
