"""Prints aligned columns."""


def print_columns(table: list[list[str]]) -> None:
    """The first column to the left, the others to the right."""
    widths = [max(len(line[i]) for line in table) for i in range(len(table[0]))]
    for label, *numbers in table:
        cells = [text.rjust(width) for text, width in zip(numbers, widths[1:], strict=True)]
        print(label.ljust(widths[0]), *cells, sep="  ")
