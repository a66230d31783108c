"""Writing a float model in a foreign format, as that format's producer would."""
