"""The public LightningModules: their arguments, hooks and results."""
