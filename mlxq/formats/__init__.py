"""One module per producer: which tensors make which packed weight."""
