"""Tool calls: how a model writes them, a grammar that holds it to that, and reading them back."""
