"""Conversations: how they reach a chat template, and how a model's answer is read."""
