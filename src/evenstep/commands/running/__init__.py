"""From a job to a finished run: launching its ranks, and what each of them does."""
