"""Turns a Determined experiment config into an `experiment/` file."""
