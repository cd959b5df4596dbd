"""An output head and its loss, with a backward in high precision or in FP8."""
