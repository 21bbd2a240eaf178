"""Helpers that the tests share. What is particular to one op family is in `specs`."""
