"""The trainable parts that read a frozen base."""
