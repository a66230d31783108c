"""Multiplying by a packed weight: on Metal, with native CPU kernels, or in plain MLX."""
