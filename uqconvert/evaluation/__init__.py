"""Scoring and calibration."""
