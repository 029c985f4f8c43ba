"""Read the records of a file: JSON, JSON Lines, Parquet, Arrow, CSV or TSV."""

from collections.abc import Iterator
from typing import Any

from qa_dist.data.formats.delimited_text import read_table_rows
from qa_dist.data.formats.json_text import read_json_values
from qa_dist.data.formats.sources import Source
from qa_dist.errors import InputError

_ARROW_FILE_MAGIC = b"ARROW1"  # `datasets` writes Arrow's stream format, which has none


def read_records(source: Source) -> Iterator[Any]:
    """Yield a JSON file's one value, or stream the records of any other format."""
    if source.suffix in (".parquet", ".arrow", ".feather"):
        return _read_columnar_rows(source)
    if source.suffix in (".csv", ".tsv"):
        return read_table_rows(source)
    return read_json_values(source)


def _read_columnar_rows(source: Source) -> Iterator[dict[str, Any]]:
    import pyarrow.parquet

    is_parquet = source.suffix == ".parquet"
    with source.open() as stream:
        is_arrow_file = stream.read(len(_ARROW_FILE_MAGIC)) == _ARROW_FILE_MAGIC
        stream.seek(0)
        try:
            if is_parquet:
                batches = pyarrow.parquet.ParquetFile(stream).iter_batches(4096, use_threads=False)
            elif is_arrow_file:
                file = pyarrow.ipc.open_file(stream)
                batches = map(file.get_batch, range(file.num_record_batches))
            else:
                batches = pyarrow.ipc.open_stream(stream)
            for batch in batches:
                yield from batch.to_pylist()
        except (pyarrow.ArrowException, OSError) as error:
            format_name = "Parquet" if is_parquet else "Arrow"
            raise InputError(f"{source.path}: cut off or not {format_name}: {error}") from None
