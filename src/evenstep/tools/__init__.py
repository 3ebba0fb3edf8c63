"""What the commands that do not train do with a config or a run."""
