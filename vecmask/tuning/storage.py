"""Where a study is kept, and the lock that lets many commands share it."""

import hashlib
import importlib.util
import math
import re
import secrets
import time
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path
from typing import Any

import optuna
import sqlalchemy
from optuna.storages import JournalStorage, RDBStorage
from optuna.storages.journal import JournalFileBackend, JournalFileOpenLock
from sqlalchemy.engine.interfaces import DBAPIConnection

from vecmask.config.flags import StudyConfig
from vecmask.config.run_config import RunConfig
from vecmask.errors import ConfigError, Problem, did_you_mean, one_line
from vecmask.locks import Lock, LockBusy
from vecmask.redaction import without_passwords
from vecmask.runs.folder import claim_numbered, folder_name

STORAGE_ERRORS = (sqlalchemy.exc.SQLAlchemyError, optuna.exceptions.StorageInternalError, OSError)
_ADVISORY_LOCK = int.from_bytes(b"vecmask")

_SQLITE_CANNOT_LOCK = ("disk I/O error", "database is locked")

IDLE_SECONDS = 30
"""PostgreSQL ends a transaction of ours that is silent for this long, which frees a vanished host's locks."""

# So that a server that has vanished gives an error, and not a wait of hours.
_LIBPQ_DEFAULTS = {
    "connect_timeout": "10",
    "keepalives_idle": "5",
    "keepalives_interval": "5",
    "keepalives_count": "3",
    "tcp_user_timeout": "20000",
}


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
                self._file = Path(address if url is None else url.database or "")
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
            raise ConfigError(Problem("--storage", what, fix)) from None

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
                connection, deadline = self._engine.connect(), time.monotonic() + seconds
                held.callback(_release, connection)
                take = sqlalchemy.select(sqlalchemy.func.pg_try_advisory_xact_lock(_ADVISORY_LOCK))
                while not connection.scalar(take):
                    if time.monotonic() > deadline:
                        raise LockBusy
                    time.sleep(0.05)
            yield


def _release(connection: sqlalchemy.Connection) -> None:
    """A connection that is broken holds no lock either, and the work that was done under it stands."""
    with suppress(sqlalchemy.exc.DBAPIError), connection:
        connection.rollback()


def explain(error: BaseException) -> str:
    """The database driver's own error, in one line and without passwords."""
    cause = error.__cause__ if isinstance(error, optuna.exceptions.StorageInternalError) else None
    return one_line(getattr(cause or error, "orig", error))[:300].rstrip(".")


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
    events = [(_limit_idle_time, "connect")] if url.get_backend_name() == "postgresql" else []
    return {"pool_pre_ping": True, "pool_events": events}


def _limit_idle_time(connection: DBAPIConnection, record: object) -> None:
    """For Optuna's connections too: they lock rows."""
    with closing(connection.cursor()) as cursor:
        cursor.execute(f"SET idle_in_transaction_session_timeout = '{IDLE_SECONDS}s'")
    connection.commit()


def _connect(address: str, url: sqlalchemy.URL | None) -> optuna.storages.BaseStorage:
    if url is None:
        # The default lock is a symbolic link, which Windows lets few users make.
        return JournalStorage(JournalFileBackend(address, JournalFileOpenLock(address)))
    return RDBStorage(url.render_as_string(hide_password=False), _engine_options(url))


def study_folder(config: RunConfig, name: str) -> Path:
    """The folder of a study's results. A name that is unsafe in a path is escaped, and gets a hash."""
    safe = re.sub(r"[^\w.+-]|^\.", "-", name)[:100]
    suffix = "" if safe == name else f"-{hashlib.sha256(name.encode()).hexdigest()[:8]}"
    return Path(config.log_folder, config.algo, "studies", safe + suffix)


def _default_address(folder: Path) -> str:
    return sqlalchemy.URL.create("sqlite", database=str(folder / "study.db")).render_as_string()


def _unnamed_studies(config: RunConfig) -> list[str]:
    """The names of the studies that were started without `--study-name`, the oldest first."""
    stem, parent = f"{folder_name(config.env)}-study-", study_folder(config, "any").parent
    numbers = [path.name.removeprefix(stem) for path in parent.glob("*") if path.name.startswith(stem)]
    return [f"{stem}{number}" for number in sorted(filter(str.isdecimal, numbers), key=int)]


def open_to_tune(flags: StudyConfig, config: RunConfig) -> tuple[Storage, str, Path]:
    """The study's storage, its name, and the folder for its results."""
    storage = Storage(flags.storage) if flags.storage else None
    name, stem = flags.study_name, f"{folder_name(config.env)}-study-"
    if not name and storage is not None:
        name = stem + secrets.token_hex(4)
    elif not name and config.resume and (earlier := _unnamed_studies(config)):
        name = earlier[-1]
    elif not name:
        first_free = len(_unnamed_studies(config)) + 1
        name = claim_numbered(lambda number: study_folder(config, f"{stem}{number}"), first_free).name
    folder = study_folder(config, name)
    return storage or Storage(_default_address(folder)), name, folder


def stored_study(flags: StudyConfig, config: RunConfig) -> optuna.Study:
    """Load the study of `--study-name`; without it, the storage's only one or the log folder's newest."""
    name = flags.study_name
    if not flags.storage:
        name = name or next(reversed(_unnamed_studies(config)), "")
        if not name or not study_folder(config, name).is_dir():
            known = [path.name for path in study_folder(config, "any").parent.glob("*")]
            fix = did_you_mean(name, known, "Name it with --storage and --study-name.")
            what = f"{config.log_folder} has no such study of {config.algo}."
            raise ConfigError(Problem("--trial-id", what, fix))
    storage = Storage(flags.storage or _default_address(study_folder(config, name or "")), must_exist=True)
    names = optuna.get_all_study_names(storage.optuna)
    name = name or (names[0] if len(names) == 1 else None)
    if name not in names:
        fix = did_you_mean(name, names, f"It has {', '.join(names) or 'none'}.")
        raise ConfigError(Problem("--study-name", f"{storage.label} has no study named {name}.", fix))
    return optuna.load_study(study_name=name, storage=storage.optuna)


def stored_trial(study: optuna.Study, number: int) -> optuna.trial.FrozenTrial:
    trials = study.get_trials(deepcopy=False)
    if number >= len(trials):
        what = f"the study {study.study_name} has no trial {number}."
        raise ConfigError(Problem("--trial-id", what, f"It has {len(trials)}, counted from 0."))
    return trials[number]
