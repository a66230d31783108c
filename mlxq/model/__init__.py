"""mlx-lm's architectures, with packed layers put in place."""
