"""What is tried and refused before training, and the plan that is then printed."""
