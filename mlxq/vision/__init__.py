"""Vision models: reading images, and what each family of models does with them."""
