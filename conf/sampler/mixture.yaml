# Several datasets (an evenstep.sources.Parts) mixed in fixed proportions.
_target_: evenstep.samplers.Mixture
shares: null  # a list, or {part: share}; null is equal shares
stages: null  # other shares before those: [{until: 1_000_000tokens, shares: ...}, ...]
