"""Hold a conversation. The second turn reads only what is new.

python examples/chat.py MODEL
"""

import sys

import mlxq

model, tokenizer = mlxq.load(sys.argv[1])

with mlxq.Chat(model, tokenizer, system="Answer briefly.", max_tokens=64) as chat:
    print(chat.send("What is the capital of France?"))

    for chunk in chat.stream("And of Italy?"):
        print(chunk.text, end="", flush=True)
    print(f"\n{chunk.cached_tokens} of {chunk.prompt_tokens} prompt tokens came from the cache.")
