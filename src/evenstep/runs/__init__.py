"""A run's life: an attempt, a resume, a fork, its mirror and its trained weights."""
