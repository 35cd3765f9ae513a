"""Guided decoding: masks that keep a reply to a grammar."""
