"""Scoring a model on data."""
