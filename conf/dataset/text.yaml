# A text file as windows of bytes, for a language model. By default, Python's own help pages.
root: null  # a text file; null is Python's help pages
context: 64
train:
  _target_: evenstep_lab.language.Text
  path: ${dataset.root}
  context: ${dataset.context}
  split: train
val:
  _target_: evenstep_lab.language.Text
  path: ${dataset.root}
  context: ${dataset.context}
  split: val
