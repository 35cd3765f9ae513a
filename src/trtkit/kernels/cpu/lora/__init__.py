"""LoRA adapters beside the base model's GEMMs, with another adapter for each request of a step."""
