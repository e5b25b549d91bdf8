"""Stand-ins for CANN and for a GPU, each with the tests that hold it to the real one's rules."""
