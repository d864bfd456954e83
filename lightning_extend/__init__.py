"""Add a class, an output or a layer to a trained network, with its old outputs unchanged."""

import lazy_loader

# The public names are listed in __init__.pyi and load on first use, so a lower part never pulls in a higher one.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
