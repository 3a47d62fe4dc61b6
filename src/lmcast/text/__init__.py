"""Text in and text out: the tokenizer, the chat template, and streaming."""
