# Paragraphs of Python's help pages, as rows of tokens: no download.
tokenizer: bytes
context: 128
packing: stream
too_long: refuse
train: &split
  _target_: evenstep.sources.tokens
  tokenizer: ${dataset.tokenizer}
  context: ${dataset.context}
  packing: ${dataset.packing}
  too_long: ${dataset.too_long}
  documents: &texts {_target_: evenstep_lab.python_texts.python_texts, kind: prose, split: train}
val: {<<: *split, documents: {<<: *texts, split: val}}
