from mlxq.cli import main

main()
