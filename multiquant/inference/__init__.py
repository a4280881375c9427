"""Feeding data to a model, and scoring its outputs."""
