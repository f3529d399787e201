"""Tokens and browser sessions. Only hashes are stored; both are too random to need a slow one."""

import hashlib
import secrets
import threading
import time
from dataclasses import dataclass
from typing import Any

from sqlalchemy import Row, delete, exc, select, true

from layerdiff_core.models.api import NewToken, Scope, Token, TokenRequest
from layerdiff_server.errors import NotFoundError, UnauthorizedError
from layerdiff_server.store.db.schema import sessions, tokens
from layerdiff_server.store.runs.listing import moment
from layerdiff_server.store.store import Store

SESSION_SECONDS = 14 * 24 * 3600
CODE_SECONDS = 15 * 60


@dataclass(frozen=True)
class Identity:
    scopes: frozenset[str]
    project: str | None = None  # None for all
    token_id: str | None = None  # None for the server's own admin token

    def allows(self, scope: Scope) -> bool:
        return scope in self.scopes or "admin" in self.scopes


_ADMIN = Identity(frozenset({"admin"}))


def create_token(store: Store, request: TokenRequest) -> NewToken:
    secret = f"ld_{secrets.token_urlsafe(32)}"
    values = {
        "id": secrets.token_hex(6),
        "hash": _hash(secret),
        "name": request.name,
        "scopes": ",".join(sorted(set(request.scopes))),
        "project": request.project,
        "created_at": time.time(),
    }
    with store.db.write() as connection:
        row = connection.execute(tokens.insert().values(values).returning(tokens)).one()
    return NewToken(token=secret, **_token(row).model_dump())


def list_tokens(store: Store, project: str | None) -> list[Token]:
    query = select(tokens).where(true() if project is None else tokens.c.project == project)
    with store.db.read() as connection:
        return [_token(row) for row in connection.execute(query.order_by(tokens.c.created_at))]


def revoke_token(store: Store, token_id: str, project: str | None) -> None:
    """Its browser sessions end with it."""
    reach = true() if project is None else tokens.c.project == project
    with store.db.write() as connection:
        if not connection.execute(delete(tokens).where(tokens.c.id == token_id, reach)).rowcount:
            raise NotFoundError("No token has that id. List them with `layerdiff token list`.")


class Gate:
    """Turns secrets into identities."""

    def __init__(self, store: Store, admin_token: str) -> None:
        self._store, self._admin_token = store, admin_token
        self._codes: dict[str, float] = {}  # hash to expiry, which is 0 once it is used
        self._lock = threading.Lock()

    def new_code(self) -> str:
        """A short-lived code that signs one browser in as the admin. A log may show it."""
        code = secrets.token_urlsafe(32)
        self._codes[_hash(code)] = time.time() + CODE_SECONDS
        return code

    def by_code(self, code: str) -> Identity | None:
        if not self.has_issued(code):
            return None
        with self._lock:
            expiry, self._codes[_hash(code)] = self._codes[_hash(code)], 0
        return _ADMIN if expiry > time.time() else None

    def has_issued(self, code: str) -> bool:
        return _hash(code) in self._codes

    def by_token(self, secret: str) -> Identity | None:
        if secrets.compare_digest(_hash(secret), _hash(self._admin_token)):
            return _ADMIN
        with self._store.db.read() as connection:
            row = connection.execute(select(tokens).where(tokens.c.hash == _hash(secret))).first()
        return None if row is None else _identity(row)

    def by_session(self, secret: str) -> Identity | None:
        query = select(tokens, sessions.c.hash.label("session")).select_from(
            sessions.outerjoin(tokens)
        )
        query = query.where(sessions.c.hash.in_(self._session_hashes(secret)))
        with self._store.db.read() as connection:
            row = connection.execute(query.where(sessions.c.expires_at > time.time())).first()
        if row is None:
            return None
        if row.id is not None:
            return _identity(row)
        return _ADMIN if row.session == self._session_hashes(secret)[1] else None

    def start_session(self, identity: Identity) -> str:
        secret = secrets.token_urlsafe(32)
        of_token, of_admin = self._session_hashes(secret)
        values = {
            "hash": of_token if identity.token_id else of_admin,
            "token_id": identity.token_id,
            "expires_at": time.time() + SESSION_SECONDS,
        }
        try:
            with self._store.db.write() as connection:
                connection.execute(delete(sessions).where(sessions.c.expires_at < time.time()))
                connection.execute(sessions.insert().values(values))
        except exc.IntegrityError:
            raise UnauthorizedError("That token has been revoked. Ask for another.") from None
        return secret

    def end_session(self, secret: str) -> None:
        with self._store.db.write() as connection:
            hashes = self._session_hashes(secret)
            connection.execute(delete(sessions).where(sessions.c.hash.in_(hashes)))

    def _session_hashes(self, secret: str) -> tuple[str, str]:
        """The admin token has no row to revoke, so its sessions are tied to its value."""
        return _hash(secret), _hash(f"{secret}\0{self._admin_token}")


def _hash(secret: str) -> str:
    return hashlib.sha256(secret.encode(errors="replace")).hexdigest()


def _identity(row: Row[Any]) -> Identity:
    return Identity(frozenset(row.scopes.split(",")), row.project, row.id)


def _token(row: Row[Any]) -> Token:
    return Token(
        id=row.id,
        name=row.name,
        scopes=row.scopes.split(","),
        project=row.project,
        created_at=moment(row.created_at),
    )
