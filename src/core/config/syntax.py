"""Why a file is not TOML. The parser says where, and seldom why."""

import re
from tomllib import TOMLDecodeError

# Each is tried on the rest of the line from where the parser stopped.
_ADVICE = {
    "[\u201c\u201d\u201e\u2018\u2019]": "use straight quotes",
    "[\u00a0\u202f\u3000]": "replace the special space there with a plain one",
    r"(?i:true|false)\b": "write true and false in lower case",
}


def explained(error: TOMLDecodeError, text: str) -> str:
    message = str(error)
    if not (place := re.search(r"line (\d+), column (\d+)", message)):
        return message
    line, column = text.split("\n")[int(place[1]) - 1], int(place[2]) - 1
    advice = next((_ADVICE[start] for start in _ADVICE if re.match(start, line[column:])), None)
    if not advice and message.startswith("Invalid value") and line[column:].strip():
        advice = "text needs quotes"
    if not advice and "\\" in line[:column]:
        advice = "put text with a backslash in single quotes"
    return f"{message}; {advice}" if advice else message
