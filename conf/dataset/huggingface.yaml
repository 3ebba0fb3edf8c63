# Texts or images with labels, from the Hub or from Parquet, JSON Lines or CSV files.
name: null  # on the Hub
root: null  # or local files
subset: null
splits: null  # each split's name, or its files' pattern; null goes by the names
streaming: false
text_column: null
pair_column: null  # a second text, as for entailment
target_column: null  # the text to generate, for task=seq2seq
image_column: null  # images also need an augment, such as augment=imagenet
label_column: null
classes: null
tokenizer: null  # a Hub name, a folder, or bytes
max_length: null  # cuts texts to so many tokens; null refuses one that the model cannot take
split_column: null  # null is `split`; false reads none
group_column: null  # rows with one value of it, such as a patient, stay on one side of a holdout
header: null  # the headings of a CSV or TSV file that has none
delimiter: null  # one character, or tab
encoding: null  # null is UTF-8
quoting: null  # csv or none; null is none for tab-separated files, and else csv
train: &split
  _target_: evenstep.sources.huggingface
  name: ${dataset.name}
  root: ${dataset.root}
  subset: ${dataset.subset}
  splits: ${dataset.splits}
  streaming: ${dataset.streaming}
  text_column: ${dataset.text_column}
  pair_column: ${dataset.pair_column}
  target_column: ${dataset.target_column}
  image_column: ${dataset.image_column}
  label_column: ${dataset.label_column}
  classes: ${dataset.classes}
  tokenizer: ${dataset.tokenizer}
  max_length: ${dataset.max_length}
  split_column: ${dataset.split_column}
  group_column: ${dataset.group_column}
  header: ${dataset.header}
  delimiter: ${dataset.delimiter}
  encoding: ${dataset.encoding}
  quoting: ${dataset.quoting}
  split: train
val: {<<: *split, split: val}
test: {<<: *split, split: test}
collate: {_target_: evenstep.sources.pad}
