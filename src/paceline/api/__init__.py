"""`LLM` and `AsyncLLM`: two thin fronts on one runtime."""
