"""Tests of the user's own objects, for what would make a number wrong. They leave no trace."""
