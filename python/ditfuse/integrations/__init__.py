"""Fuses the modules of diffusers and transformers models in place. Imports neither library."""
