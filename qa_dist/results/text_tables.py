"""Aligned tables for a terminal."""

from collections.abc import Container

from tabulate import tabulate


def format_text_table(
    header: list[str], rows: list[list[str]], right_columns: Container[int]
) -> str:
    alignments = ["right" if index in right_columns else "left" for index in range(len(header))]
    # The header is passed as a row, because tabulate would pad it further.
    return tabulate([header, *rows], tablefmt="plain", colalign=alignments, disable_numparse=True)
