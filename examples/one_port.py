"""Retrieve, rerank and chat through one port, with three clients.

pip install langchain-openai ollama openai
paceline serve HuggingFaceTB/SmolLM2-135M-Instruct sentence-transformers/all-MiniLM-L6-v2 \
    cross-encoder/ms-marco-MiniLM-L6-v2
python examples/one_port.py http://127.0.0.1:8080 "How long can I keep a book?"
"""

import sys

import ollama
from langchain_core.vectorstores import InMemoryVectorStore
from langchain_openai import OpenAIEmbeddings
from openai import OpenAI

PASSAGES = [
    "The library opens at nine on weekdays.",
    "Books can be borrowed for three weeks.",
    "The cafe on the ground floor sells soup.",
    "A late book costs ten cents a day.",
]

url, question = sys.argv[1:]

embeddings = OpenAIEmbeddings(
    model="all-MiniLM-L6-v2",
    base_url=f"{url}/v1",
    api_key="unused",
    # Otherwise LangChain sends the ids of OpenAI's tokenizer, which mean other words to this model.
    check_embedding_ctx_length=False,
)
store = InMemoryVectorStore.from_texts(PASSAGES, embeddings)
nearest = [document.page_content for document in store.similarity_search(question, k=3)]

# OpenAI's API has no reranking, but its client can post to any route.
ranking = OpenAI(base_url=f"{url}/v1", api_key="unused").post(
    "/rerank",
    body={"model": "ms-marco-MiniLM-L6-v2", "query": question, "documents": nearest, "top_n": 1},
    cast_to=object,
)
best = nearest[ranking["results"][0]["index"]]
print(f"Passage: {best}")

messages = [
    {"role": "system", "content": "Answer from the passage only."},
    {"role": "user", "content": f"Passage: {best}\n\nQuestion: {question}"},
]
options = {"temperature": 0, "num_predict": 60}
for piece in ollama.Client(url).chat(
    "SmolLM2-135M-Instruct", messages, options=options, stream=True
):
    print(piece.message.content, end="", flush=True)
print()
