"""Readers of file formats. `evenstep.sources` exports the public ones."""
