"""Find installed fonts for the characters that Matplotlib's own font lacks."""

import unicodedata
from contextlib import suppress
from typing import NamedTuple

from matplotlib import font_manager

_DEFAULT_FAMILY = "DejaVu Sans"


class FontChoice(NamedTuple):
    families: list[str]  # in the order that they are tried
    missing_characters: str

    def describe_missing_font(self) -> str:
        names = (unicodedata.name(character, "unnamed") for character in self.missing_characters)
        scripts = ", ".join(dict.fromkeys(name.split()[0] for name in names))
        return (
            f"no installed font has {self.missing_characters[:20]!r} ({scripts}), so the PDFs show "
            "boxes; install a Noto Sans font for that script, such as fonts-noto-cjk or "
            "fonts-noto-core, and repeat the command"
        )


def choose_fonts(text: str) -> FontChoice:
    families = [_DEFAULT_FAMILY]
    default_font = font_manager.get_font(font_manager.findfont(_DEFAULT_FAMILY))
    missing = {ord(item) for item in text if item.isprintable()} - default_font.get_charmap().keys()
    # Not Matplotlib's cached list, which lacks a font that was installed since.
    for path in sorted(font_manager.findSystemFonts(), key=_rank_font_file) if missing else ():
        with suppress(RuntimeError, OSError):  # a bitmap font, or a damaged file
            font = font_manager.get_font(path)
            if covered := missing & font.get_charmap().keys():
                font_manager.fontManager.addfont(path)
                families.append(font.family_name)
                missing -= covered
    return FontChoice(families, "".join(map(chr, sorted(missing))))


def _rank_font_file(path: str) -> tuple[bool, bool, str]:
    return "Sans" not in path, "Bold" in path, path
