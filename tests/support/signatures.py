"""Parses the text of a function signature."""

import inspect

import torch


def parse_signature(text):
    scope = {"torch": torch}
    exec(f"def function{text}: ...", scope)
    return inspect.signature(scope["function"])
