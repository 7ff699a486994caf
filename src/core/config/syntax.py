"""Why a file is not TOML. The parser says where, and seldom why."""

import re
from tomllib import TOMLDecodeError

# How the parser's message starts, what its line holds, and the advice. A | marks where it stopped.
_CAUSES = (
    ("Invalid|Illegal|Expected", "[\u201c\u201d\u201e\u2018\u2019]", "use straight quotes"),
    ("", "\\|[\u00a0\u202f\u3000]", "replace the special space there with a plain one"),
    ("Invalid value", r"\|(?i:true|false)\b", "write true and false in lower case"),
    ("Invalid value", r"=.*\|[^\W\d]", "text needs quotes"),
    ("Unescaped|Invalid hex", r"\\", "put text with a backslash in single quotes"),
)


def explained(error: TOMLDecodeError, text: str) -> str:
    message = str(error)
    if not (place := re.search(r"line (\d+), column (\d+)", message)):
        return message
    line, column = text.split("\n")[int(place[1]) - 1].replace("|", " "), int(place[2]) - 1
    marked = f"{line[:column]}|{line[column:]}"
    for start, sign, advice in _CAUSES:
        if re.match(start, message) and re.search(sign, marked):
            return f"{message}; {advice}"
    return message
