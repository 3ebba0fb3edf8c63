# Prompts, each with a chosen and a rejected answer: as texts, or as lists of messages.
name: null  # on the Hub
root: null  # or local files
subset: null
splits: null  # each split's name on the Hub, or its files' pattern
tokenizer: bytes
prompt_column: prompt  # null: both answers start with it
chosen_column: chosen
rejected_column: rejected
as_chat: false  # put texts through the chat template too
context: 1024  # the most tokens in a prompt with an answer
too_long: refuse  # or skip
split_column: null  # the column of each row's split; null is `split`
header: null
delimiter: null
encoding: null
quoting: null
train: &split
  _target_: evenstep.sources.preferences
  name: ${dataset.name}
  root: ${dataset.root}
  subset: ${dataset.subset}
  splits: ${dataset.splits}
  tokenizer: ${dataset.tokenizer}
  prompt_column: ${dataset.prompt_column}
  chosen_column: ${dataset.chosen_column}
  rejected_column: ${dataset.rejected_column}
  as_chat: ${dataset.as_chat}
  context: ${dataset.context}
  too_long: ${dataset.too_long}
  split_column: ${dataset.split_column}
  header: ${dataset.header}
  delimiter: ${dataset.delimiter}
  encoding: ${dataset.encoding}
  quoting: ${dataset.quoting}
  split: train
val: {<<: *split, split: val}
test: {<<: *split, split: test}
collate: {_target_: evenstep.sources.pad}
