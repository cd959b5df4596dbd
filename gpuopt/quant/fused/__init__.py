"""One autograd node for an optional RMSNorm, several Linears that read it, and an optional activation and Linear."""
