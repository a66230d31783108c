"""`mlxq convert`: any model that mlxq runs, as a checkpoint that stock mlx-lm opens."""
