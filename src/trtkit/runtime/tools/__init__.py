"""Tool calls and reasoning: how a model writes them, what a request allows, and reading them out of a reply."""
