"""Measuring speed on this machine: of a model, of each scheme's kernel, and to tune Metal."""
