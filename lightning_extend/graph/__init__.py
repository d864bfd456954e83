"""Looking inside a network: taps, dependencies, surgery and stored activations."""
