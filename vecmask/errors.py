"""Every error that vecmask raises on purpose, and the helpers that word them and keep secrets out."""

import difflib
import errno
import importlib.util
import re
import traceback
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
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
_PACKAGE = f"{Path(__file__).parent.as_posix()}/"
_MACHINERY = (_PACKAGE, "/gymnasium/envs/registration", "<frozen", "/pkgutil", "/importlib/")
DISK_FULL = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


@dataclass(frozen=True)
class Problem:
    """One mistake in a config, a flag or an argument. A `ConfigError` has them in `.problems`.

    :param where: its place, such as `my.yml:7` or `--env`
    :param what: what is wrong there
    :param fix: how to put it right

    Example::

        try:
            vecmask.load("no/such/run")
        except vecmask.ConfigError as error:
            print(error.problems[0].fix)
    """

    where: str
    what: str
    fix: str = ""

    def __post_init__(self) -> None:
        for name in ("what", "fix"):
            object.__setattr__(self, name, without_passwords(getattr(self, name)))

    def __str__(self) -> str:
        return f"{self.where}: {self.what} {self.fix}".strip()


class VecmaskError(Exception):
    """The base class of every error that vecmask raises on purpose.

    Example::

        try:
            vecmask.load("no/such/run")
        except vecmask.VecmaskError as error:
            print(error)
    """


class ConfigError(VecmaskError, ValueError):
    """A setting, an argument or a file is wrong, so nothing was started. It is a `ValueError` too.

    :param problems: each `Problem` that was found, kept as `.problems`

    Example::

        try:
            vecmask.load("no/such/run")
        except vecmask.ConfigError as error:
            print([problem.where for problem in error.problems])
    """

    def __init__(self, *problems: Problem) -> None:
        super().__init__(*problems)
        self.problems = problems

    def __str__(self) -> str:
        return "\n".join(map(str, self.problems))


class MaskError(VecmaskError):
    """An action mask is missing, does not fit the action space, or allows nothing.

    :param message: the place, the value and the fix
    :param env_index: the env whose mask it is, if that is known
    :param step: how many steps that env had taken
    :param fix: the end of the message, which says what to do

    Example::

        venv = vecmask.MaskedDummyVecEnv([lambda: gym.make("Taxi-v4")], action_mask="info:mask")
        try:
            venv.reset()
        except vecmask.MaskError as error:
            print(error.env_index, error.fix)
    """

    def __init__(
        self, message: str, env_index: int | None = None, step: int | None = None, fix: str = ""
    ) -> None:
        super().__init__(message)
        self.env_index, self.step, self.fix = env_index, step, fix


class WorkerError(VecmaskError):
    """An env raised, or its process died or hung.

    :param message: a headline, and below it the env's own traceback
    :param env_index: the env that failed, if that is known
    :param cause: the env's exception, or what became of its process, on one line
    :param doing: the call that raised, such as "step()"

    Example::

        try:
            vecmask.MaskedDummyVecEnv([lambda: gym.make("Taxi-v4", colour="yellow")])
        except vecmask.WorkerError as error:
            print(error.env_index, error.doing, error.cause)
    """

    def __init__(self, message: str, env_index: int | None = None, cause: str = "", doing: str = "") -> None:
        super().__init__(message)
        self.env_index, self.cause, self.doing = env_index, cause, doing

    @classmethod
    def from_env(
        cls, error: BaseException, env_index: int | None, doing: str, name: str = ""
    ) -> "WorkerError":
        # The traceback goes as text: not every exception survives pickling.
        trace = without_passwords("".join(traceback.format_exception(error)).rstrip())
        cause = one_line(error)
        headline = f"{name or f'env {env_index}'} failed in {doing}: {cause}"
        return cls(f"{headline}\n\n{trace}", env_index, cause, doing)


class DivergedError(VecmaskError):
    """NaN or infinity has come up in an observation, a reward, a loss or the weights."""


class RuleError(VecmaskError):
    """A rule of the user's raised, or gave an action that is not legal."""


class CompileError(VecmaskError):
    """The kernels could not be compiled."""


class OutOfRangeError(VecmaskError, ValueError):
    """A discrete observation is not one of its space's values."""


class NonFiniteUpdateError(DivergedError):
    """An update has diverged, so the model is no longer worth saving."""

    @classmethod
    def at(cls, step: int, what: str) -> "NonFiniteUpdateError":
        return cls(
            f"in the update at step {step:,}, {what} became NaN or infinite. "
            "Lower learning_rate, or scale the rewards and observations (normalize: true)."
        )


SpoiltModelError = NonFiniteUpdateError
"""Its name in 0.1.0, which programs may catch."""


class SaveError(VecmaskError):
    """A file of the run could not be written. The file that was there before is unharmed."""

    @classmethod
    def of(cls, path: object, error: OSError) -> "SaveError":
        cause, fix = error.strerror or str(error), "Make the folder writable"
        if error.errno in DISK_FULL:
            cause, fix = f"the disk is full, or a limit on it is reached ({cause})", "Free some space"
        return cls(f"{path} could not be written: {cause}. Earlier files are unharmed. {fix}.")


@contextmanager
def saving(path: object) -> Iterator[None]:
    """Turn an OSError into a SaveError that says what to do."""
    try:
        yield
    except OSError as error:
        raise SaveError.of(path, error) from error


class StudyError(VecmaskError):
    """A study cannot go on: its storage has gone, or its trials keep failing."""


def one_line(error: BaseException) -> str:
    words = without_passwords(str(error)).split()
    return f"{type(error).__name__}: {' '.join(words)}".removesuffix(": ")


def with_source_line(error: BaseException) -> str:
    """An exception on one line, with the innermost place that is not in the machinery around the env."""
    frames = [
        frame
        for frame in traceback.extract_tb(error.__traceback__)
        if not any(part in Path(frame.filename).as_posix() for part in _MACHINERY)
    ]
    place = f" ({frames[-1].filename}:{frames[-1].lineno})" if frames else ""
    return f"{one_line(error).partition(' was raised from the environment creator')[0].rstrip('.')}{place}."


def shown(value: object) -> str:
    """A user's value, short enough for a message."""
    remember_secrets(value)  # The rest of the message may quote a part of it.
    text = without_passwords(repr(value))
    return text if len(text) <= 120 else f"{text[:117]}..."


def counted(count: int, noun: str) -> str:
    """`1 episode`, `2,000 episodes`. In a phrase, the noun is the word before "of", or else the last."""
    head, of, tail = noun.partition(" of ")
    return f"{count:,} {head}{'' if count == 1 else 's'}{of}{tail}"


def printable(text: str) -> str:
    """A user's text on one line, with whatever a terminal would obey written as an escape."""
    controls = "[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]"
    return re.sub(controls, lambda found: found[0].encode("unicode_escape").decode(), text)


def did_you_mean(word: object, known: Iterable[str], otherwise: str = "") -> str:
    """Suggest the known word that is nearest to a misspelt one."""
    by_lower_case = {name.lower(): name for name in known}
    close = difflib.get_close_matches(str(word).lower(), by_lower_case, n=1, cutoff=0.7)
    return f"Did you mean {by_lower_case[close[0]]}?" if close else otherwise


def not_one_of(where: str, value: object, choices: Iterable[str]) -> Problem:
    choices = list(choices)
    what = f"{value!r} is not one of {', '.join(choices)}."
    return Problem(where, what, did_you_mean(value, choices, "Pick one."))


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
    """A text, or JSON data, with `***` for each password in a URL and each value under a secret's key.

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
    found: list[object] = []
    _hidden_in_data(settings, found)
    while found:
        value = found.pop()
        if isinstance(value, dict):
            found += value.values()
        elif isinstance(value, list | tuple):
            found += value
        elif isinstance(value, str | int):
            secret = str(value).strip("'\"").removeprefix("Bearer ")
            if len(secret) >= _SHORTEST_REMEMBERED:
                _remembered.add(secret)


def _hidden_in_data(data: object, found: list[object], parent: object = None) -> object:
    """:param found: gets each value that is hidden
    :param parent: the key that the data is under
    """
    if isinstance(data, str):
        return _hidden_in_text(data, found)
    if isinstance(data, dict):
        hidden = {}
        for key, value in data.items():
            if _is_secret_item(str(key), value, parent):
                found.append(value)
                value = HIDDEN
            hidden[_hidden_in_data(key, found)] = _hidden_in_data(value, found, key)
        return hidden
    if isinstance(data, list | tuple):
        items, previous = [], None
        for item in data:
            # A program's arguments, or a header as a pair.
            if isinstance(previous, str) and _FLAG_OR_HEADER.fullmatch(previous) and is_secret(previous):
                found.append(item)
                item = HIDDEN
            items.append(_hidden_in_data(item, found))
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


def _hidden_in_text(text: str, found: list[object]) -> str:
    """For URLs, and for values as Python, JSON, YAML or an HTTP header writes them."""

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
        found.append(value)
        quoted = _QUOTED_VALUE.match(value)
        quote = quoted["quote"] if quoted else ""
        pieces += [text[position:start], quote, HIDDEN, quote]
        position = end
    return "".join([*pieces, text[position:]])


def _end_of_value(text: str, assignment: re.Match[str]) -> int:
    """Where the value after a key ends. That is where it begins, if what follows is no value."""
    start, before = assignment.end(), text[: assignment.start()].rstrip(" ")[-1:]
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


def missing_extra(where: str, module: str, extra: str) -> Iterator[Problem]:
    if importlib.util.find_spec(module) is None:
        yield Problem(where, f"needs {module}, which is not installed.", f"pip install 'vecmask[{extra}]'")
