"""`dataset=table`: rows of numeric and categorical columns."""
