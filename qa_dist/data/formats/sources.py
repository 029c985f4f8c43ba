"""Resolve a data set name to a site's copy, a download, the demo corpus or a path."""

import gzip
import io
import json
import re
import sys
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import IO, cast

from qa_dist.config.site import Site
from qa_dist.data.formats import synthetic
from qa_dist.errors import InputError, format_suggestion
from qa_dist.storage import get_cache_root, hold_lock, write_atomically

_SQUAD_URL = "https://rajpurkar.github.io/SQuAD-explorer/dataset/"
_GLOVE_URL = "https://nlp.stanford.edu/data/"
_COURSE_ARTICLES = (
    *("Normans", "Computational_complexity_theory", "Huguenot", "Steam_engine", "1973_oil_crisis"),
    *("European_Union_law", "Packet_switching", "Harvard_University", "Yuan_dynasty", "Warsaw"),
    *("Immune_system", "Scottish_Parliament", "Islamism", "Imperialism", "French_and_Indian_War"),
    "Force",
)
_HUB_NAME = re.compile(r"\w[\w-]*/[\w-]+(\.\d[\w-]*)*")


@dataclass(frozen=True)
class Download:
    url: str
    md5: str
    member: str | None = None  # the file to read, in a zip that has several
    articles: tuple[str, ...] = ()  # the articles to keep, if not all


KNOWN_DOWNLOADS = {
    "squad-1.1-train": Download(_SQUAD_URL + "train-v1.1.json", "981b29407e0affa3b1b156f72073b945"),
    "squad-1.1-dev": Download(_SQUAD_URL + "dev-v1.1.json", "3e85deb501d4e538b6bc56f786231552"),
    "squad-2.0-train": Download(_SQUAD_URL + "train-v2.0.json", "62108c273c268d70893182d5cf8df740"),
    "squad-2.0-dev": Download(_SQUAD_URL + "dev-v2.0.json", "246adae8b7002f8679c027697b0b7cf8"),
    "squad-2.0-course-dev": Download(
        _SQUAD_URL + "dev-v2.0.json", "246adae8b7002f8679c027697b0b7cf8", articles=_COURSE_ARTICLES
    ),
    "glove-6b-100d": Download(
        _GLOVE_URL + "glove.6B.zip", "056ea991adb4740ac6bf1b6d9b50408b", member="glove.6B.100d.txt"
    ),
    "glove-840b-300d": Download(
        _GLOVE_URL + "glove.840B.300d.zip", "2ffafcc9f9ae46fc8c95f32372976137"
    ),
}


@dataclass(frozen=True)
class Source:
    name: str  # a known name, or the absolute path
    path: Path
    member: str | None = None
    articles: tuple[str, ...] = ()

    @property
    def suffix(self) -> str:
        """Return the extension of the file or, if it is compressed, of its content."""
        name = self.path.name
        if self.path.suffix.lower() == ".zip":
            with self.open() as member:
                name = member.name
        return Path(name.lower().removesuffix(".gz")).suffix

    @contextmanager
    def open_text(self, newline: str | None = None) -> Iterator[IO[str]]:
        """Open the file as UTF-8, with or without a byte-order mark, or as UTF-16."""
        with self.open() as stream:
            encoding = json.detect_encoding(stream.read(4))
            stream.seek(0)
            text = io.TextIOWrapper(stream, encoding, newline=newline)
            try:
                yield text
            except UnicodeDecodeError as error:
                byte_offset = stream.tell() - len(error.object) + error.start
                raise InputError(
                    f"{self.path}: byte {byte_offset} is not UTF-8; save as UTF-8"
                ) from None

    @contextmanager
    def open(self) -> Iterator[IO[bytes]]:
        """Open the file as a binary stream, decompressing gzip or zip."""
        try:
            with ExitStack() as stack:
                stream: IO[bytes] = stack.enter_context(self.path.open("rb"))
                header = stream.read(40)
                stream.seek(0)
                if not header:
                    raise InputError(f"{self.path}: the file is empty")
                if header.startswith(b"version https://git-lfs"):
                    raise InputError(f"{self.path}: this is a Git LFS pointer; run `git lfs pull`")
                if self.path.suffix.lower() == ".gz":
                    stream = cast(IO[bytes], stack.enter_context(gzip.open(stream)))
                elif self.path.suffix.lower() == ".zip":
                    archive = stack.enter_context(zipfile.ZipFile(stream))
                    stream = stack.enter_context(archive.open(self._select_member(archive)))
                yield stream
        except (EOFError, gzip.BadGzipFile, zipfile.BadZipFile, zlib.error) as error:
            raise InputError(f"{self.path}: the archive is cut off or corrupt: {error}") from None

    def _select_member(self, archive: zipfile.ZipFile) -> str:
        names = [
            name for name in archive.namelist() if not name.endswith("/") and "__MACOSX" not in name
        ]
        if self.member in names:
            return self.member
        if len(names) != 1:
            raise InputError(f"{self.path}: contains {', '.join(names)}; unzip the one to use")
        return names[0]


def find_source(name: str, site: Site) -> Source:
    download = KNOWN_DOWNLOADS.get(name)
    if name in site.files:
        path = site.files[name]
        if not path.is_file():
            raise InputError(f"the site profile maps {name!r} to {str(path)!r}, which is missing")
    elif download:
        path = _download_file(name, download)
    elif name in synthetic.FILES:
        path = synthetic.generate_file(name)
    else:
        path = Path(name).expanduser()
        if not path.is_file():
            is_path = "/" in name or path.suffix[1:].isalpha()
            known_names = [*KNOWN_DOWNLOADS, *synthetic.FILES, *site.files]
            hint = "" if is_path else format_suggestion(name, known_names)
            if _HUB_NAME.fullmatch(name) and not path.parent.exists():
                hint = (
                    f"; for a data set on the Hub, run `hf download {name} --repo-type dataset "
                    "--local-dir DIRECTORY`, and name its files, as in 'DIRECTORY/**/train*'"
                )
            raise InputError(f"no such data file: {name!r}{hint}")
        name = str(resolve_directory(path))
    if download:
        return Source(name, resolve_directory(path), download.member, download.articles)
    return Source(name, resolve_directory(path))


def is_known_name(name: str, site: Site) -> bool:
    return name in site.files or name in KNOWN_DOWNLOADS or name in synthetic.FILES


def resolve_directory(path: Path) -> Path:
    """Resolve all but the name, since a link's target in the Hub's cache has no extension."""
    return path.parent.resolve() / path.name


def is_substitute_file(name: str, file: str) -> bool:
    """Return whether a known name was read from a file named differently from its download."""
    if name not in KNOWN_DOWNLOADS:
        return False
    file_name = Path(file).name.removesuffix(".gz")
    return not KNOWN_DOWNLOADS[name].url.endswith("/" + file_name)


def _download_file(name: str, download: Download) -> Path:
    target_path = get_cache_root() / download.url.rpartition("/")[2]
    with hold_lock(get_cache_root() / ".download.lock"):
        if target_path.is_file():
            return target_path
        import pooch

        print(f"downloading {download.url}", file=sys.stderr)
        try:
            with write_atomically(target_path) as staging_path:
                pooch.HTTPDownloader(progressbar=True)(download.url, staging_path, None)
                if (md5 := pooch.file_hash(str(staging_path), "md5")) != download.md5:
                    raise OSError(f"its MD5 is {md5}, not {download.md5}")
        except OSError as error:
            reason = str(error) if type(error) is OSError else type(error).__name__
            raise InputError(
                f"cannot download {name} ({reason}); fetch {download.url} "
                f"and put it at {target_path}"
            ) from None
    return target_path
