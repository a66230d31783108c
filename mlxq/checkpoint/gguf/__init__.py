"""The GGUF container: its header, the choice among files, and the tokenizer inside."""
