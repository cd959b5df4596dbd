"""The modules: parameters and options, no arithmetic."""
