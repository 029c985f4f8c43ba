"""CSV files that open correctly in pandas and in a spreadsheet."""

import codecs
import csv
import io
import json
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from qa_dist.storage import write_atomically

Row = dict[str, Any]

_FORMULA = re.compile(r"\s*[=+\-@]|[\t\r]")
_SMALL_NUMBER_COLUMNS = ("p_value", "device_hours")


@dataclass
class Table:
    columns: list[str]
    rows: list[Row]

    def format_csv(self) -> str:
        buffer = io.StringIO()
        writer = csv.writer(buffer)
        writer.writerow(self.columns)
        writer.writerows(
            [_format_cell(key, row.get(key)) for key in self.columns] for row in self.rows
        )
        return buffer.getvalue()

    def write(self, path: Path) -> None:
        """Write the file if it has changed, so that its mtime is when the results last did."""
        content = self.format_csv().encode(errors="backslashreplace")
        if not content.isascii():
            content = codecs.BOM_UTF8 + content  # or Excel assumes a legacy code page
        if not path.exists() or path.read_bytes() != content:
            with write_atomically(path) as staging_path:
                staging_path.write_bytes(content)


def _format_cell(column: str, value: Any) -> str:
    if value is None:
        return ""
    if isinstance(value, str):
        return f"'{value}" if _FORMULA.match(value) else value
    if isinstance(value, float) and "." not in column:  # setting columns are not rounded
        return f"{value:.4g}" if column in _SMALL_NUMBER_COLUMNS else f"{value:.4f}"
    return json.dumps(value)
