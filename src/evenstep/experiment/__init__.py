"""From a job to a trained model: the wiring, the preflight checks, resume and fork."""
