"""Checks too slow or too demanding of the machine for the test suite. See docs/testing.md."""
