"""Saving a state, keeping the files, and bringing it back to every rank."""
