"""An output head and its cross-entropy loss, in chunks of tokens."""
