"""source/launch.json: how a sweep was launched, and the list of files that repeat it."""

from pathlib import Path

from pydantic import Field

from qa_dist.data.store.encoded_file import EncodedFile
from qa_dist.storage import Record, RelativePath, hash_file

# It has the listed version of a file whose own path holds the user's working copy.
UNEDITED_DIRECTORY = ".listed"


class DataRecord(Record):
    file: EncodedFile
    paths: list[RelativePath]  # where the grid expects the user's own files, under source/
    digests: list[str] = Field(default_factory=list)  # of those files


class Launch(Record):
    grid: str  # a shipped grid's name, or a path under source/
    overrides: list[str]  # without those of the cluster
    versions: dict[str, str]
    data: list[DataRecord]
    files: dict[RelativePath, str] | None = None  # digests; an earlier release listed none
    resources: list[str] = Field(default_factory=list)  # the plug-ins' files that are not code
    option_files: list[str] = Field(default_factory=list)  # that `model.options` names

    def find_file(self, source_directory: Path, path: str) -> Path | None:
        """Return the listed version of a file, or None if it was changed or removed."""
        for file in (source_directory / path, source_directory / UNEDITED_DIRECTORY / path):
            if self.files and file.is_file() and hash_file(file) == self.files[path]:
                return file
        return None
