"""Any decoder that transformers has, read from its module tree instead of from a family.

`outline` and `stored` are plain data and import quickly. The other modules import torch and transformers.
"""
