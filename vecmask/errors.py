"""Every error that vecmask raises on purpose, and the helpers that word them."""

import difflib
import errno
import importlib.util
import re
import traceback
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

from vecmask.redaction import remember_secrets, without_passwords

_PACKAGE = f"{Path(__file__).parent.as_posix()}/"
_MACHINERY = (_PACKAGE, "/gymnasium/envs/registration", "<frozen", "/pkgutil", "/importlib/")
DISK_FULL = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


@dataclass(frozen=True)
class Problem:
    """One mistake in a config, a flag or an argument. A `ConfigError` has them in `.problems`.

    :param where: its place, such as `my.yml:7` or `--env`
    :param what: what is wrong there
    :param fix: how to put it right
    :param code: its kind, such as `unknown-setting`, which stays the same when the wording changes

    Example::

        try:
            vecmask.load("no/such/run")
        except vecmask.ConfigError as error:
            print(error.problems[0].fix)
    """

    where: str
    what: str
    fix: str = ""
    code: str = field(default="", kw_only=True)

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
        self.env_index = env_index
        self.step = step
        self.fix = fix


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
        self.env_index = env_index
        self.cause = cause
        self.doing = doing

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


class SaveError(VecmaskError):
    """A file of the run could not be written. The file that was there before is unharmed."""

    @classmethod
    def of(cls, path: object, error: OSError) -> "SaveError":
        cause = error.strerror or str(error)
        fix = "Make the folder writable"
        if error.errno in DISK_FULL:
            cause = f"the disk is full, or a limit on it is reached ({cause})"
            fix = "Free some space"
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


def with_source_line(error: BaseException, libraries: tuple[str, ...] = ()) -> str:
    """Return an exception on one line, with its innermost place outside our machinery and these libraries."""
    skipped = (*_MACHINERY, *(f"/{name}/" for name in libraries), "/contextlib.py")
    frames = [
        frame
        for frame in traceback.extract_tb(error.__traceback__)
        if not any(part in Path(frame.filename).as_posix() for part in skipped)
    ]
    place = f" ({frames[-1].filename}:{frames[-1].lineno})" if frames else ""
    cause, _, _ = one_line(error).partition(" was raised from the environment creator")  # Gymnasium's words.
    return f"{cause.rstrip('.')}{place}."


def shown(value: object) -> str:
    """Return a user's value as a text that is short enough for a message."""
    remember_secrets(value)  # The rest of the message may quote a part of it.
    text = without_passwords(repr(value))
    if len(text) > 120:
        return f"{text[:117]}..."
    return text


def counted(count: int, noun: str) -> str:
    """Return `1 episode` or `2,000 episodes`. A phrase's noun is the word before "of", or else its last."""
    if count == 1:
        return f"1 {noun}"
    head, of, tail = noun.partition(" of ")
    return f"{count:,} {head}s{of}{tail}"


def printable(text: str) -> str:
    """Return a user's text on one line, with whatever a terminal would obey written as an escape."""
    controls = "[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]"
    return re.sub(controls, lambda match: match[0].encode("unicode_escape").decode(), text)


def did_you_mean(word: object, known: Iterable[str], otherwise: str = "") -> str:
    """Suggest the known word that is nearest to a misspelt one."""
    by_lower_case = {name.lower(): name for name in known}
    close = difflib.get_close_matches(str(word).lower(), by_lower_case, n=1, cutoff=0.7)
    if not close:
        return otherwise
    return f"Did you mean {by_lower_case[close[0]]}?"


def not_one_of(where: str, value: object, choices: Iterable[str]) -> Problem:
    choices = list(choices)
    what = f"{value!r} is not one of {', '.join(choices)}."
    return Problem(where, what, did_you_mean(value, choices, "Pick one."), code="not-a-choice")


def missing_extra(where: str, module: str, extra: str) -> Iterator[Problem]:
    if importlib.util.find_spec(module) is None:
        yield Problem(
            where,
            f"needs {module}, which is not installed.",
            f"pip install 'vecmask[{extra}]'",
            code="missing-extra",
        )
