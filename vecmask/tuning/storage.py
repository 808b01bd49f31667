"""Where a study is kept, and what lets many commands share it.

A `Storage` is Optuna's, with a lock. The `Backlog` rides out its outages, and the `HeartbeatMonitor` finds
the trials of a command that has vanished. Last come the functions that find a study by the flags.
"""

import hashlib
import importlib.util
import math
import re
import secrets
import time
import uuid
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path
from typing import Any, TypeVar

import optuna
import sqlalchemy
from optuna.storages import JournalStorage, RDBStorage
from optuna.storages.journal import JournalFileBackend, JournalFileOpenLock
from optuna.trial import FrozenTrial
from sqlalchemy.engine.interfaces import DBAPIConnection

from vecmask.config.flags import StudyConfig
from vecmask.config.run_config import RunConfig
from vecmask.errors import ConfigError, Problem, StudyError, did_you_mean, one_line
from vecmask.locks import Lock, LockBusy, has_ended, this_process
from vecmask.redaction import without_passwords
from vecmask.run.folder import claim_numbered, folder_name

STORAGE_ERRORS = (sqlalchemy.exc.SQLAlchemyError, optuna.exceptions.StorageInternalError, OSError)
_ADVISORY_LOCK = int.from_bytes(b"vecmask")

_SQLITE_CANNOT_LOCK = ("disk I/O error", "database is locked")

IDLE_SECONDS = 30
"""PostgreSQL ends a transaction of ours that is silent for this long, which frees a vanished host's locks."""
PATIENCE_SECONDS = 600.0
"""How long an outage may last before the study gives up."""
RETRY_SECONDS = 1.0
BEAT_SECONDS = 5.0
GRACE_SECONDS = 30.0
"""How long a trial's heartbeat may stand still before its command is taken to have vanished."""

# So that a server that has vanished gives an error, and not a wait of hours.
_LIBPQ_DEFAULTS = {
    "connect_timeout": "10",
    "keepalives_idle": "5",
    "keepalives_interval": "5",
    "keepalives_count": "3",
    "tcp_user_timeout": "20000",
}

T = TypeVar("T")


class Storage:
    """An Optuna storage with a lock. `address` is a database's URL, or the path of a journal file."""

    def __init__(self, address: str, must_exist: bool = False) -> None:
        optuna.logging.set_verbosity(optuna.logging.ERROR)
        self.label = without_passwords(address)
        self._file: Path | None = None
        self._engine: sqlalchemy.Engine | None = None
        try:
            url = _url(address)
            if url is None or url.get_backend_name() == "sqlite":
                self._file = Path(address) if url is None else Path(url.database or "")
                if must_exist and not self._file.is_file():
                    raise FileNotFoundError("there is no such file")
                self._file.parent.mkdir(parents=True, exist_ok=True)
            elif url.get_backend_name() == "postgresql":
                self._engine = sqlalchemy.create_engine(url, **_engine_options(url))
            # Two commands that find an empty database would both make its tables.
            with self.locked():
                self.optuna: optuna.storages.BaseStorage = _connect(address, url)
        except (*STORAGE_ERRORS, ValueError, ImportError, RuntimeError) as error:
            what = f"{self.label} cannot be opened: {explain(error)}."
            fix = "Check the address, and that the server is up."
            if any(sign in explain(error) for sign in _SQLITE_CANNOT_LOCK):
                fix = "SQLite needs file locks. Where there are none, use a journal: --storage study.log"
            raise ConfigError(Problem("--storage", what, fix, code="storage-unavailable")) from None

    @property
    def can_lock(self) -> bool:
        return self._file is not None or self._engine is not None

    @contextmanager
    def locked(self, seconds: float = math.inf) -> Iterator[None]:
        """Keep other commands out. The lock is released with its process, however that ends.

        :param seconds: how long to wait for it, before `LockBusy` is raised
        """
        with ExitStack() as held:
            if self._file is not None:
                lock = Lock(Path(f"{self._file}.turn"))
                lock.acquire(seconds)
                held.callback(lock.release)
            elif self._engine is not None:
                connection = self._engine.connect()
                held.callback(_release, connection)
                deadline = time.monotonic() + seconds
                take = sqlalchemy.select(sqlalchemy.func.pg_try_advisory_xact_lock(_ADVISORY_LOCK))
                while not connection.scalar(take):
                    if time.monotonic() > deadline:
                        raise LockBusy
                    time.sleep(0.05)
            yield


def _release(connection: sqlalchemy.Connection) -> None:
    """Give up PostgreSQL's lock. A broken connection holds none, and the work done under it stands."""
    with suppress(sqlalchemy.exc.DBAPIError), connection:
        connection.rollback()


def explain(error: BaseException) -> str:
    """Return the database driver's own error, in one line and without passwords."""
    cause = error
    if isinstance(error, optuna.exceptions.StorageInternalError) and error.__cause__ is not None:
        cause = error.__cause__
    return one_line(getattr(cause, "orig", error))[:300].rstrip(".")


def _url(address: str) -> sqlalchemy.URL | None:
    if "://" not in address:
        return None
    try:
        url = sqlalchemy.make_url(address)
    except (sqlalchemy.exc.ArgumentError, ValueError):  # Its message would quote a part of the address.
        raise ValueError("it is not a database's URL") from None
    if url.drivername in ("postgres", "postgresql"):
        driver = "psycopg" if importlib.util.find_spec("psycopg") else "psycopg2"
        url = url.set(drivername=f"postgresql+{driver}")
    if url.get_backend_name() == "postgresql" and url.get_driver_name().startswith("psycopg"):
        url = url.set(query=_LIBPQ_DEFAULTS | dict(url.query))
    return url


def _engine_options(url: sqlalchemy.URL) -> dict[str, Any]:
    if url.get_backend_name() == "sqlite":
        return {"connect_args": {"timeout": 60}}
    if url.get_backend_name() == "postgresql":
        return {"pool_pre_ping": True, "pool_events": [(_limit_idle_time, "connect")]}
    return {"pool_pre_ping": True}


def _limit_idle_time(connection: DBAPIConnection, record: object) -> None:
    """Set `IDLE_SECONDS` on a new connection. Optuna's need it too, since they lock rows."""
    with closing(connection.cursor()) as cursor:
        cursor.execute(f"SET idle_in_transaction_session_timeout = '{IDLE_SECONDS}s'")
    connection.commit()


def _connect(address: str, url: sqlalchemy.URL | None) -> optuna.storages.BaseStorage:
    if url is None:
        # The default lock is a symbolic link, which Windows lets few users make.
        return JournalStorage(JournalFileBackend(address, JournalFileOpenLock(address)))
    return RDBStorage(url.render_as_string(hide_password=False), _engine_options(url))


class Backlog:
    """Rides out an outage of the storage: writes wait in order, and the trials go on.

    Every use of the storage goes through here. An action may be cut short, and is then called again.

    :param on_outage: called each time that the storage fails
    """

    def __init__(self, note: Callable[[str], None], on_outage: Callable[[], None]) -> None:
        self._note = note
        self._on_outage = on_outage
        self._writes: deque[tuple[Callable[[], object], str]] = deque()
        self._down_since: float | None = None
        self._next_try = 0.0
        self._cause = ""

    @property
    def is_down(self) -> bool:
        return self._down_since is not None

    def write(self, action: Callable[[], object], content: str = "") -> None:
        """Call `action` now, or once the storage is back. The user is told `content` if it never is."""
        self._writes.append((action, content))
        self.attempt(lambda: None)

    def attempt(self, action: Callable[[], T]) -> T | None:
        """Make the waiting writes, and then call `action`. Return None while the storage is down."""
        if time.monotonic() < self._next_try:
            return None
        try:
            while self._writes:
                write, _ = self._writes[0]
                write()
                self._writes.popleft()
            result = action()
        except STORAGE_ERRORS as error:
            self._failed(error)
            return None
        if self.is_down:
            self._down_since = None
            self._note("The study's storage is back.")
        return result

    def insist(self, action: Callable[[], T], is_stopping: Callable[[], bool]) -> T:
        """Do as `attempt` does, but wait for the storage. A command that is stopping tries only once."""
        while True:
            time.sleep(max(0.0, self._next_try - time.monotonic()))
            results = self.attempt(lambda: [action()])  # In a list, since the action too may give None.
            if results is not None:
                return results[0]
            self.give_up_if_overdue(at_once=is_stopping())

    def give_up_if_overdue(self, at_once: bool = False) -> None:
        """Raise `StudyError` if the storage has been down for too long."""
        if self._down_since is None:
            return
        if at_once or time.monotonic() - self._down_since >= PATIENCE_SECONDS:
            unwritten = "".join(f"\nNot recorded: {content}" for _, content in self._writes if content)
            raise StudyError(
                f"the study's storage failed: {self._cause}. "
                f"The trials that it has recorded stand; run the command again.{unwritten}"
            )

    def _failed(self, error: BaseException) -> None:
        self._cause = explain(error)
        self._next_try = time.monotonic() + RETRY_SECONDS
        self._on_outage()
        if not self.is_down:
            self._down_since = time.monotonic()
            self._note(
                f"The study's storage failed: {self._cause}. "
                f"The trials go on, and it is tried again for {PATIENCE_SECONDS / 60:g} minutes."
            )


def new_owner() -> dict[str, Any]:
    """Return what tells this command's trials from those of any other, in this process too."""
    return this_process() | {"command": uuid.uuid4().hex}


class HeartbeatMonitor:
    """Finds the trials whose command has vanished.

    Optuna's own heartbeat needs `Study.optimize` and a database. This one is a trial's attribute, so it works
    in a journal file too, and it does not need the machines' clocks to agree.
    """

    def __init__(self) -> None:
        self._seen: dict[int, tuple[float, float]] = {}  # Each trial's last beat, and when we first saw it.

    def forget(self) -> None:
        """Give every trial its grace anew: no heart can beat while the storage is down."""
        self._seen = {}

    def vanished(self, running: list[FrozenTrial]) -> list[FrozenTrial]:
        """Return the trials whose heartbeat or process has stopped."""
        now = time.monotonic()
        seen_before = self._seen
        self._seen = {}
        gone = []
        for trial in running:
            beat = trial.user_attrs.get("heartbeat")
            if beat is None:  # Another program's trial.
                continue
            last_beat, since = seen_before.get(trial.number, (None, now))
            if beat != last_beat:
                since = now
            self._seen[trial.number] = beat, since
            if now - since > GRACE_SECONDS or has_ended(trial.user_attrs["owner"]):
                gone.append(trial)
        return gone


def open_to_tune(flags: StudyConfig, config: RunConfig) -> tuple[Storage, str, Path]:
    """Return the storage of the study that is to be run, its name, and the folder for its results."""
    if flags.storage:
        name = flags.study_name or _stem_of_unnamed(config) + secrets.token_hex(4)
        return Storage(flags.storage), name, study_folder(config, name)
    name = flags.study_name or _name_unnamed_study(config)
    folder = study_folder(config, name)
    return Storage(_default_address(folder)), name, folder


def stored_study(flags: StudyConfig, config: RunConfig) -> optuna.Study:
    """Load the study of `--study-name`; without it, the storage's only one or the log folder's newest."""
    name = flags.study_name
    address = flags.storage
    if not address:
        name = name or next(reversed(_unnamed_studies(config)), "")
        if not name or not study_folder(config, name).is_dir():
            known = [path.name for path in _studies_folder(config).glob("*")]
            fix = did_you_mean(name, known, "Name it with --storage and --study-name.")
            what = f"{config.log_folder} has no such study of {config.algo}."
            raise ConfigError(Problem("--trial-id", what, fix, code="no-such-study"))
        address = _default_address(study_folder(config, name))
    storage = Storage(address, must_exist=True)
    names = optuna.get_all_study_names(storage.optuna)
    if not name:
        name = names[0] if len(names) == 1 else None
    if name not in names:
        what = f"{storage.label} has no study named {name}."
        fix = did_you_mean(name, names, f"It has {', '.join(names) or 'none'}.")
        raise ConfigError(Problem("--study-name", what, fix, code="no-such-study"))
    return optuna.load_study(study_name=name, storage=storage.optuna)


def stored_trial(study: optuna.Study, number: int) -> FrozenTrial:
    trials = study.get_trials(deepcopy=False)
    if number >= len(trials):
        what = f"the study {study.study_name} has no trial {number}."
        fix = f"It has {len(trials)}, counted from 0."
        raise ConfigError(Problem("--trial-id", what, fix, code="no-such-trial"))
    return trials[number]


def study_folder(config: RunConfig, name: str) -> Path:
    """Return the folder of a study's results. A name that is unsafe in a path is escaped, and gets a hash."""
    safe = re.sub(r"[^\w.+-]|^\.", "-", name)[:100]
    if safe != name:
        safe += f"-{hashlib.sha256(name.encode()).hexdigest()[:8]}"
    return _studies_folder(config) / safe


def _studies_folder(config: RunConfig) -> Path:
    return Path(config.log_folder, config.algo, "studies")


def _default_address(folder: Path) -> str:
    return sqlalchemy.URL.create("sqlite", database=str(folder / "study.db")).render_as_string()


def _stem_of_unnamed(config: RunConfig) -> str:
    return f"{folder_name(config.env)}-study-"


def _unnamed_studies(config: RunConfig) -> list[str]:
    """Return the names of the studies that were started without `--study-name`, the oldest first."""
    stem = _stem_of_unnamed(config)
    names = [path.name for path in _studies_folder(config).glob("*")]
    numbers = [name.removeprefix(stem) for name in names if name.startswith(stem)]
    return [f"{stem}{number}" for number in sorted(filter(str.isdecimal, numbers), key=int)]


def _name_unnamed_study(config: RunConfig) -> str:
    """Return the newest one's name with `--resume`, and else claim the folder of the next number."""
    earlier = _unnamed_studies(config)
    if config.resume and earlier:
        return earlier[-1]
    stem = _stem_of_unnamed(config)
    return claim_numbered(lambda number: study_folder(config, f"{stem}{number}"), len(earlier) + 1).name
