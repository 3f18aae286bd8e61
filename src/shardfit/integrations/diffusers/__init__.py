"""diffusers, which is optional. Each file imports it inside functions, or not at all."""
