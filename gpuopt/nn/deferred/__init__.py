"""Values that are computed late, so that what a forward does to them can run as one kernel or one node.

A module whose dataflow has been recorded passes its own forward a `Tracked` in place of each input. Every step that the
forward then takes gives another deferred value, if it led to a fusion in the recording. Any other use gives the real
value. So the recording decides only how fast a call is, and never what it computes.
"""
