r"""Names in text formats. A character that would be misread becomes \xHH or \uHHHH."""

import re

_ALWAYS = r"[\\\x00-\x1f\x7f-\x9f\u2028\u2029\ufeff]"
# Also white space at either end, and a start that a spreadsheet takes for a quote or a formula.
_IN_TABLES = re.compile(rf"{_ALWAYS}|\A[\s\"=@]|\s\Z|\A[-+](?!\d+\Z)")
_IN_WORDS = re.compile(rf"{_ALWAYS}|\s")


def _code(found: re.Match) -> str:
    code = ord(found[0])
    return f"\\x{code:02x}" if code < 256 else f"\\u{code:04x}"


def as_cell(name: str) -> str:
    return _IN_TABLES.sub(_code, name)


def as_word(name: str) -> str:
    return _IN_WORDS.sub(_code, name)


def unescaped(text: str) -> str:
    return re.sub(r"\\x([0-9a-f]{2})|\\u([0-9a-f]{4})", lambda x: chr(int(x[1] or x[2], 16)), text)
