"""Text corpora for language models: reading, tokenizing, caching and batching."""
