"""A user's own code, as small as it can be. `conf/` beside it names it."""
