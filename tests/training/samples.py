"""Training data for the tiny models. The stored checkpoint depends on all of it."""

import json

TEMPLATE = (
    "{% for message in messages %}{{ message.role[0] }}:{{ message.content }}<|endoftext|>\n"
    "{% endfor %}{% if add_generation_prompt %}a:{% endif %}"
)


def chat(*turns):
    roles = ("user", "assistant")
    return {"messages": [{"role": roles[i % 2], "content": text} for i, text in enumerate(turns)]}


CHATS = [chat(f"Wer ist {'é' * number}?", "the fox") for number in range(10)]


def write_records(path, records):
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path
