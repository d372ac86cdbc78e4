"""Tables, drawings and timings of a net. Each takes a Plan, never a Net. Internal."""
