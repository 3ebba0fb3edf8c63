# Documents for a language model, tokenized once into a cache, as rows of `context` tokens.
name: null  # on the Hub
root: null  # or local files: texts, tables, or ready-made tokens (.bin, .npy)
subset: null
splits: null  # each split's name, or its files' pattern; null goes by the names
tokenizer: bytes  # or a Hub name, a folder, or for token files ids:SIZE
context: 1024
text_column: text
prompt_column: null  # goes before the text, and is left out of the loss
messages_column: null  # conversations, with a loss on the assistant's turns; auto finds their columns
dtype: null  # of token files with no header; null is uint16 if the vocabulary fits, and else uint32
streaming: false
packing: stream  # or documents: whole ones, each attending only to itself
too_long: refuse  # or split, truncate, skip
cache_gb: null  # for a root such as s3://bucket/data: keep so much of it on this disk
split_column: null  # null is `split`; false reads none
group_column: null  # rows with one value of it, such as a patient, stay on one side of a holdout
header: null  # the headings of a CSV or TSV file that has none
delimiter: null  # one character, or tab
encoding: null  # null is UTF-8
quoting: null  # csv or none; null is none for tab-separated files, and else csv
train: &split
  _target_: evenstep.sources.tokens
  name: ${dataset.name}
  root: ${dataset.root}
  subset: ${dataset.subset}
  splits: ${dataset.splits}
  tokenizer: ${dataset.tokenizer}
  context: ${dataset.context}
  text_column: ${dataset.text_column}
  prompt_column: ${dataset.prompt_column}
  messages_column: ${dataset.messages_column}
  dtype: ${dataset.dtype}
  streaming: ${dataset.streaming}
  packing: ${dataset.packing}
  too_long: ${dataset.too_long}
  cache_gb: ${dataset.cache_gb}
  split_column: ${dataset.split_column}
  group_column: ${dataset.group_column}
  header: ${dataset.header}
  delimiter: ${dataset.delimiter}
  encoding: ${dataset.encoding}
  quoting: ${dataset.quoting}
  split: train
val: {<<: *split, split: val}
test: {<<: *split, split: test}
