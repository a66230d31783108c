"""Containers: from files to named raw tensors, a config and a tokenizer."""
