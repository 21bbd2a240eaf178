"""The one way in which these modules turn a step down."""


class NotCapturable(Exception):
    """Its text tells the user why the step runs without a graph."""
