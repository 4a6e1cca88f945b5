"""The settings: their schema, their YAML, and the objects that they name."""
