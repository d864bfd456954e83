"""What a fit of new classes does: counting, solving or stepping, containing, and holding a budget."""
