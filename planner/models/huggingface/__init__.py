"""Hugging Face configs and checkpoints, read without torch or transformers."""
