"""Files: where models come from, and how checkpoints and engines are stored."""
