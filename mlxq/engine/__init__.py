"""Many generations at once: what `mlxq.Chat`, `mlxq chat` and `mlxq serve` all run on."""
