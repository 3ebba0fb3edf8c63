# Your table of numbers and categories: a CSV, TSV or Parquet file, or a folder with train.csv.
root: null
label_column: label  # the heading of what is to be predicted
label_type: null  # class or number; null is class, unless the labels look like amounts
numeric: null  # headings of columns to take as numbers, whatever they look like
categorical: null  # headings of columns to take as categories, with all their values
ignore: null  # headings of columns to leave out; ids are left out anyway
missing: null  # more spellings of a missing value, such as [-999]
splits: null  # each split's files, as in {train: a.csv, val: b.csv}
split_column: null  # the column that names each row's split
group_column: null  # rows with one value of it, such as a patient, stay on one side of a holdout
delimiter: null  # one character, or tab
encoding: null  # such as cp1251
train: &split
  _target_: evenstep.sources.table
  root: ${dataset.root}
  label_column: ${dataset.label_column}
  label_type: ${dataset.label_type}
  numeric: ${dataset.numeric}
  categorical: ${dataset.categorical}
  ignore: ${dataset.ignore}
  missing: ${dataset.missing}
  splits: ${dataset.splits}
  split_column: ${dataset.split_column}
  group_column: ${dataset.group_column}
  delimiter: ${dataset.delimiter}
  encoding: ${dataset.encoding}
  split: train
val: {<<: *split, split: val}
test: {<<: *split, split: test}
