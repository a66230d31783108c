"""What the tests share. Nothing here works out an expected value with mlxq."""
