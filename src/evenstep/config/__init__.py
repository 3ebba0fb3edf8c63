"""From the command line to a checked config, and from the config to objects."""
