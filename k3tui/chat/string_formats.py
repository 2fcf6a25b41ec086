"""The values of a string's `format` in JSON Schema that a grammar can enforce."""

# Those that llguidance knows, though only for a string in quotes.
QUOTED_FORMATS = (
    *("date", "time", "date-time", "duration"),
    *("email", "hostname", "ipv4", "ipv6", "uri", "uuid"),
)

_DATE = r"\d{4}-((0[1-9]|1[0-2])-(0[1-9]|[12]\d)|(0[13-9]|1[0-2])-30|(0[13578]|1[02])-31)"
_TIME = r"([01]\d|2[0-3])(:[0-5]\d){2}(\.\d+)?(Z|[+-]([01]\d|2[0-3]):[0-5]\d)"
_HOURS = r"T(\d+H(\d+M(\d+S)?)?|\d+M(\d+S)?|\d+S)"
_LABEL = r"[a-zA-Z\d]([a-zA-Z\d-]{0,28}[a-zA-Z\d])?"
_BYTE = r"(25[0-5]|2[0-4]\d|1\d\d|[1-9]?\d)"
_IPV4 = rf"{_BYTE}(\.{_BYTE}){{3}}"
_HEX = r"[\da-fA-F]"
_GROUP = f"{_HEX}{{1,4}}"
_IPV6 = f"{_GROUP}(:{_GROUP}){{7}}|({_GROUP}(:{_GROUP}){{0,2}})?::({_GROUP}(:{_GROUP}){{0,3}})?"


def _uuid(version: object = _HEX, variant: str = _HEX) -> str:
    return f"{_HEX}{{8}}-{_HEX}{{4}}-{version}{_HEX}{{3}}-{variant}{_HEX}{{3}}-{_HEX}{{12}}"


def _base64(letter: str) -> str:
    return f"({letter}{{4}})*({letter}{{2}}==|{letter}{{3}}=)?"


# A regular expression for the usual form of each. Those from `ipvanyaddress` on are pydantic's.
FORMAT_PATTERNS = {
    "date": _DATE,
    "time": _TIME,
    "date-time": f"{_DATE}T{_TIME}",
    "duration": rf"P((\d+Y(\d+M(\d+D)?)?|\d+M(\d+D)?|\d+D)({_HOURS})?|{_HOURS}|\d+W)",
    "email": r"[\w+-]+(\.[\w+-]+)*@[a-zA-Z\d]+([.-][a-zA-Z\d]+)*",
    "hostname": rf"{_LABEL}(\.{_LABEL}){{0,7}}",
    "ipv4": _IPV4,
    "ipv6": _IPV6,
    "uri": r"[a-z][a-z\d+.-]*:([\w.~!$&'()*+,;=:@/?#-]|%[\da-fA-F]{2})+",
    "uuid": _uuid(),
    "ipvanyaddress": f"{_IPV4}|{_IPV6}",
    "base64": _base64(r"[a-zA-Z\d+/]"),
    "base64url": _base64(r"[\w-]"),
    **{f"uuid{version}": _uuid(version, "[89abAB]") for version in range(1, 9)},
}
