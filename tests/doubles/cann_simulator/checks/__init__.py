"""Tests of the simulated CANN runtime itself."""
