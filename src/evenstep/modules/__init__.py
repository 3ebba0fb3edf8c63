"""A user's modules: their names, copies, modes, blocks and first weights."""
