"""What a fit of new layers does: inserting them, training them, and judging them against the previous network."""
