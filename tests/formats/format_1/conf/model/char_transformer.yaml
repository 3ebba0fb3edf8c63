# A small causal transformer, for dataset=text.
_target_: evenstep_lab.language.CharTransformer
vocabulary_size: ${data:vocabulary_size}
context: ${data:context}
width: 96
layers: 2
heads: 4
