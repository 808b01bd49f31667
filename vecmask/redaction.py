"""Keep passwords and keys out of all that vecmask stores or says: records, reports and messages."""

import re
from typing import TypeVar, cast

T = TypeVar("T")

_PASSWORD = re.compile(
    r"""
    (?P<port> \b(?:http|ws)s?://[^\s/:@]*:\d+[/?\#] )  # An @ after this is in the path.
    | (?P<user> \w://[^\s/:\[]*: )
    (?: \S*(?=@)
      | (?! \d+[/'",)] ) (?: (?!://)[^@\n] )*+ (?=@) \S*(?=@)  # With spaces. A port is none.
    )
    | (?P<key> [?&;\ ](?i:(?:ssl)?passw(?:or)?d|(?<!\ )pwd)= ) (?!\*\*\*)
      (?: '[^'\n]*(?='(?:[,)}\]]|$)) | "[^"\n]*(?="(?:[,)}\]]|$))
        | (?: (?! ['"](?:[,)}\]]|$) ) [^&\n] )*  # Up to the next parameter, or the quote that ends the URL.
      )
    | (?P<signature> [?&](?i:sig|(?:x-\w+-)?signature)= ) [^&\s'"]*
    """,
    re.VERBOSE,
)
HIDDEN = "***"

# These are matched against the end of a key, written as `lower_case_words`.
_SECRET_KEY = re.compile(
    r"""
    (?: pass_?(?:word|wd|phrase)s? | secrets? | token | credentials? | authorization
      | (?:^|_) (?: pwd | o?auth | creds | jwt | bearer )
      | (?:api|access|auth|refresh)_?tokens
      | (?:db|user|admin|smtp|proxy)_?pass
      | (?: api | access | secret | private | auth | licen[cs]e | signing | encryption | subscription | ssh
          | account | client | consumer | (?:^|_)app | openai | wandb )_?keys? (?:_id|_base)?
    )
    (?: _?\d++ | _(?:str|string|hash|b64|base64|prod|dev|test|old|new) )* $
    """,
    re.VERBOSE,
)
_INNOCENT_KEY = re.compile(
    r"""
    (?:^|_)
    (?: (?:n|num|max|min|per) _ (?:tokens?|secrets?|passwords?)  # A count or a rate.
      | (?: pad | padding | bos | eos | sos | unk | sep | cls | mask | start | end | stop | special
          | blank | empty | player | opponent | goal | target ) _token  # Of a vocabulary or a board.
    ) (?:_?\d+)? $
    """,
    re.VERBOSE,
)
_ASSIGNMENT = re.compile(
    r"""
    (?<![\w.-]) (?P<key>[\w.-]++)
    (?: (?P<mapping> \\*['"]\ *:\ * ) | (?P<keyword> =(?!=) ) | (?P<statement> \ =\ (?=['"]) )
      | (?P<label> :\ + ) | (?P<pair> :(?![:/]) ) )
    """,
    re.VERBOSE,
)
_QUOTED = r"""(?P<quote>\\*['"]) (?:\\.|[^\n])*? (?: (?P=quote) | $ )"""
_QUOTED_VALUE = re.compile(rf"[bru]? {_QUOTED}", re.VERBOSE | re.MULTILINE)
_BRACKET = re.compile(rf"{_QUOTED} | (?P<opening>[(\[{{]) | (?P<closing>[)\]}}])", re.VERBOSE | re.MULTILINE)
_BARE_VALUE = re.compile(r"""(?: (?i:bearer|basic|token)\ + )? [^\s,;&'"\\()\[\]{}]*""", re.VERBOSE)
_QUERY_VALUE = re.compile(r"""(?: (?! \\*['"] (?:[\s,)}\]]|$) ) [^\s&] )*""", re.VERBOSE)
_NO_SECRETS = ("", "None", "null", "True", "true", "False", "false")
_FLAG_OR_HEADER = re.compile(r"(?i)--[\w-]+|x-[\w-]+|(?:proxy-)?authorization")
_TABLES_OF_MEASURES = ("metrics", "means", "intervals")
_SHORTEST_REMEMBERED = 6
"""A shorter value would be found in words and numbers that have nothing to do with it."""

_remembered: set[str] = set()


def is_secret(key: str) -> bool:
    """Whether the value under a key is a secret, such as that of `apiKey`, `db_password` or `Authorization`.

    The last word decides, so `n_tokens`, `token_dim` and `secret_number` are ordinary settings. A path such
    as `env_kwargs.credentials.user` is secret if any of its keys is.
    """
    first, _, rest = key.partition(".")
    if first.endswith("_kwargs") and any(is_secret(part) for part in rest.split(".") if part):
        return True
    words = re.sub(r"(?<=[a-z0-9])(?=[A-Z])|[-. ]", "_", key).lower().strip("_")
    if not re.fullmatch(r"\w+", words) or _INNOCENT_KEY.search(words):
        return False
    return bool(_SECRET_KEY.search(words))


def without_passwords(data: T) -> T:
    """Return a text, or JSON data, with `***` for each password in a URL and each value of a secret key.

    None, True and False stay, since they tell runs apart and give nothing away. Data comes out the same in
    every process. A text on its own is taken for a message, and also loses what `remember_secrets` was given.
    """
    if not isinstance(data, str):
        return cast(T, _hidden_in_data(data, []))
    message = _hidden_in_text(data, [])
    for secret in sorted(_remembered, key=len, reverse=True):
        if secret in message:
            message = re.sub(rf"(?<![^\W_]){re.escape(secret)}(?![^\W_])", HIDDEN, message)
    return cast(T, message)


def remember_secrets(settings: object) -> None:
    """Keep the secrets in JSON data out of this process's messages, where an env may quote one bare."""
    secrets: list[object] = []
    _hidden_in_data(settings, secrets)
    while secrets:
        value = secrets.pop()
        if isinstance(value, dict):
            secrets += value.values()
        elif isinstance(value, list | tuple):
            secrets += value
        elif isinstance(value, str | int):
            secret = str(value).strip("'\"").removeprefix("Bearer ")
            if len(secret) >= _SHORTEST_REMEMBERED:
                _remembered.add(secret)


def _hidden_in_data(data: object, secrets: list[object], parent: object = None) -> object:
    """Return JSON data with its secrets hidden.

    :param secrets: gets each value that is hidden
    :param parent: the key that the data is under
    """
    if isinstance(data, str):
        return _hidden_in_text(data, secrets)
    if isinstance(data, dict):
        hidden = {}
        for key, value in data.items():
            if _is_secret_item(str(key), value, parent):
                secrets.append(value)
                value = HIDDEN
            hidden[_hidden_in_data(key, secrets)] = _hidden_in_data(value, secrets, key)
        return hidden
    if isinstance(data, list | tuple):
        items, previous = [], None
        for item in data:
            # A program's arguments, or a header as a pair.
            if isinstance(previous, str) and _FLAG_OR_HEADER.fullmatch(previous) and is_secret(previous):
                secrets.append(item)
                item = HIDDEN
            items.append(_hidden_in_data(item, secrets))
            previous = item
        return items
    return data


def _is_secret_item(key: str, value: object, parent: object) -> bool:
    if value is None or isinstance(value, bool) or (isinstance(value, str) and value in _NO_SECRETS):
        return False
    if parent in _TABLES_OF_MEASURES and isinstance(value, int | float | list):
        return False  # A game may count its `token`.
    if isinstance(value, dict) and "." in key and not key.partition(".")[0].endswith("_kwargs"):
        return False  # A class and its arguments, as in `{wrappers.AddToken: {size: 3}}`.
    return is_secret(key)


def _hidden_in_text(text: str, secrets: list[object]) -> str:
    """Hide secrets in URLs, and in values as Python, JSON, YAML or an HTTP header writes them."""

    def hide_in_url(match: re.Match[str]) -> str:
        return match["port"] or f"{match['user'] or match['key'] or match['signature']}{HIDDEN}"

    text = _PASSWORD.sub(hide_in_url, text)
    pieces, position = [], 0
    for assignment in _ASSIGNMENT.finditer(text):
        if assignment.start() < position or not is_secret(assignment["key"]):
            continue
        start, end = assignment.end(), _end_of_value(text, assignment)
        value = text[start:end]
        if value.strip("\\'\"") in _NO_SECRETS or value.startswith(HIDDEN):
            continue
        secrets.append(value)
        quoted = _QUOTED_VALUE.match(value)
        quote = quoted["quote"] if quoted else ""
        pieces += [text[position:start], quote, HIDDEN, quote]
        position = end
    return "".join([*pieces, text[position:]])


def _end_of_value(text: str, assignment: re.Match[str]) -> int:
    """Return where the value after a key ends. That is where it begins, if what follows is no value."""
    start = assignment.end()
    before = text[: assignment.start()].rstrip(" ")[-1:]
    if assignment["keyword"] and before in ("?", "&"):
        return _end_of(_QUERY_VALUE, text, start)
    end = _end_of(_QUOTED_VALUE, text, start)
    if end > start:
        return end
    end = _end_of(_BARE_VALUE, text, start)
    if text.startswith(("(", "[", "{"), end):
        return _end_of_brackets(text, end)
    word = text[start:end]
    if assignment["label"] and word.isalpha() and text.startswith(" ", end):
        return start  # A sentence, as in `secret: is not a folder`.
    if assignment["pair"] and before not in ("{", ",") and word[:1].isidentifier():
        return start  # An import path, as in `guess_secret:Game`.
    return end


def _end_of(pattern: re.Pattern[str], text: str, start: int) -> int:
    match = pattern.match(text, start)
    return match.end() if match else start


def _end_of_brackets(text: str, start: int) -> int:
    depth = 0
    for match in _BRACKET.finditer(text, start):
        if match["opening"]:
            depth += 1
        elif match["closing"]:
            depth -= 1
            if depth == 0:
                return match.end()
    return len(text)
