"""The block-scaled Linear: one autograd node for a lone layer, for layers that share an input, and for a whole MLP."""
