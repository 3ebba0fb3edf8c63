# Texts or images with labels, from the Hub or from Parquet, JSON Lines or CSV files.
name: null  # on the Hub
root: null  # or local files
subset: null
splits: null  # each split's name, or its files' pattern; null goes by the names
streaming: false
text_column: null
image_column: null  # images also need an augment, such as augment=imagenet
label_column: null
classes: null
tokenizer: null  # a Hub name, a folder, or bytes
max_length: 512
train: &split
  _target_: evenstep.sources.huggingface
  name: ${dataset.name}
  root: ${dataset.root}
  subset: ${dataset.subset}
  splits: ${dataset.splits}
  streaming: ${dataset.streaming}
  text_column: ${dataset.text_column}
  image_column: ${dataset.image_column}
  label_column: ${dataset.label_column}
  classes: ${dataset.classes}
  tokenizer: ${dataset.tokenizer}
  max_length: ${dataset.max_length}
  split: train
val: {<<: *split, split: val}
test: {<<: *split, split: test}
collate: {_target_: evenstep.sources.pad}
