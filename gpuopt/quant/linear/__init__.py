"""The block-scaled Linear: its three products, its op and its public function."""
