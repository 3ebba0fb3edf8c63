"""What `show`, `check`, `profile` and `eval` do. None of them trains."""
