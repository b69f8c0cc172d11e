"""Whole jobs from file to file, which the commands run."""
