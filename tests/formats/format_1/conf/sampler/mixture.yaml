# Several datasets (an evenstep.sources.Parts) at stated shares.
_target_: evenstep.samplers.Mixture
shares: null  # a list, or {part: share}; null is equal shares
