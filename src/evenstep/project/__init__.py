"""Projects made from this template."""
