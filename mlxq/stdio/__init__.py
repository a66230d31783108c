"""`mlxq stdio`: chats for a parent process, over the protocol in docs/swift.md."""
