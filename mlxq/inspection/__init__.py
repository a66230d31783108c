"""`mlxq inspect` and `mlxq doctor`: what a model holds, and whether this machine runs it."""
