"""The few packed encodings that all formats reduce to, each with a plain decoder."""
