"""Folders in the Hugging Face layout, as trtkit writes them: exports, and checkpoints of models without a family."""
