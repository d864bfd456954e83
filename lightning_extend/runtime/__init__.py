"""All that knows the insides of a Trainer: passes over its loaders, its ranks, its loggers and its private names."""
