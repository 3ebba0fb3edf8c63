# Next-token prediction for a transformers model, weighed in tokens.
_target_: evenstep_lab.huggingface.CausalLM
prompts: []  # texts to continue after each validation
tokenizer: ${oc.select:dataset.tokenizer,null}
new_tokens: 40
as_chat: false  # put each to the model as a user's message
