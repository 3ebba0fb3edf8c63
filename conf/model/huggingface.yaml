# A transformers model. Needs the `huggingface` extra.
_target_: evenstep_lab.huggingface.transformers_model
name: distilbert/distilgpt2
head: causal_lm  # or any other AutoModelFor..., such as masked_lm; classification needs num_classes
num_classes: null
classes: ${data:classes}  # a trained head with these labels is put in their order
pretrained: true
tokenizer: ${oc.select:dataset.tokenizer,null}  # gives the end and pad tokens, and must fit the model
config: {}  # changes to its config, such as {n_layer: 2}
lora: null  # peft's LoraConfig, such as {r: 8, lora_alpha: 16}
