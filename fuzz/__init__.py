"""Fuzzers for everything that mlxq parses. docs/testing.md says how to run them."""
