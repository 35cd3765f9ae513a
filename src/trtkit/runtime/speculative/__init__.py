"""Speculative decoding: draft tokens, and their verification."""
