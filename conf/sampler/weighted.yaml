# Some records or classes should be sampled more often than others.
_target_: evenstep.sources.weights.weighted
weights: null  # a list or a file, one for each record; null uses a manifest's `weight` column
class_weights: null  # a list, a file, or {name: weight}
encoding: null  # of those files, such as cp1251
header: null  # the headings of a file that has none
delimiter: null  # one character, or tab
