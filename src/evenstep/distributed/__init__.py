"""Ranks, their collectives, and how they share a model."""
