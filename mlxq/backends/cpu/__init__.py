"""Native vector kernels, compiled for this processor on first use from the sources in `cpu/`."""
