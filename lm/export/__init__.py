"""Conversion to and from the GPT-2 format of Hugging Face transformers."""
