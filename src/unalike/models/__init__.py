"""The built-in networks, and adapters for timm, Transformers and user-defined models."""
