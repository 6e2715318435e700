"""Turn each line of standard input into a JSON record, several at a time.

python examples/extract.py MODEL < reviews.txt
"""

import sys
from typing import Literal

from pydantic import BaseModel, Field

from paceline import LLM


class Review(BaseModel):
    product: str = Field(max_length=40)
    mood: Literal["pleased", "neutral", "annoyed"]


TASK = "Give the product, and whether the writer is pleased, neutral or annoyed, as JSON."

chats = (f"{TASK}\n\n{line}" for line in sys.stdin if line.strip())
with LLM(sys.argv[1], temperature=0) as llm:
    for reply in llm.chat_many(chats, json_schema=Review):
        print(reply.parsed.model_dump_json())
