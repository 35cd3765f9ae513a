"""Runs engines: scheduling, KV blocks, sampling and text."""
