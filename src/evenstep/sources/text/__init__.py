"""Hugging Face datasets, tokenizers, and documents as rows of tokens."""
