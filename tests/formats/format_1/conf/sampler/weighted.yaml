# Some records or classes should come more often than others.
_target_: evenstep.sources.weights.weighted
weights: null  # a list or a file, one for each record; null takes a manifest's column
class_weights: null  # a list, a file, or {name: weight}
