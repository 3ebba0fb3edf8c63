# AdamW: for transformers and for fine-tuning.
_target_: torch.optim.AdamW
lr: 1e-3  # the peak LR; the `lr` group sets warm-up and decay
betas: [0.9, 0.999]
weight_decay: 0.01
