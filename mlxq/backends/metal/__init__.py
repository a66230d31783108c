"""Apple GPUs, through `mx.fast.metal_kernel`. The kernels' text is in `metal/`."""
