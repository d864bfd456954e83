"""A base and its additions as one plain module, with its losses and files."""
