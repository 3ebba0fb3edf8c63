"""`--multirun`: many jobs, side by side."""
