"""Recurrent layers: Gated DeltaNet and Mamba-2. Mamba-2's C, B and x go by the names of query, key and value."""
