"""`mlxq eval`: how well models predict a text, and how closely they follow a reference."""
