"""Create, list and revoke tokens, on LAYERDIFF_SERVER or in the local store."""

import argparse
from typing import get_args
from urllib.parse import quote

from layerdiff_cli.common import add_json, emit, emit_json, emit_table
from layerdiff_client.client import Client, request_body
from layerdiff_core.models.api import NewToken, Page, Scope, Token, TokenRequest
from layerdiff_core.notices import notify


def configure(parser: argparse.ArgumentParser) -> None:
    actions = parser.add_subparsers(dest="action", required=True)
    create = actions.add_parser("create", help="print a new token, once", allow_abbrev=False)
    create.add_argument("name", metavar="NAME", help="who or what it is for")
    create.add_argument(
        "--scope",
        action="append",
        required=True,
        type=str.lower,
        choices=get_args(Scope),
        help="may be repeated",
    )
    create.add_argument("--project", metavar="NAME", help="default: all projects")
    add_json(create)
    listing = actions.add_parser("list", help="list tokens, without secrets", allow_abbrev=False)
    listing.add_argument("--project", metavar="NAME", help="default: all projects")
    add_json(listing)
    revoke = actions.add_parser("revoke", help="end a token and its sessions", allow_abbrev=False)
    revoke.add_argument("id", metavar="ID", help="as `layerdiff token list` shows it")


def run(args: argparse.Namespace) -> int:
    with Client() as client:
        {"create": _create, "list": _list, "revoke": _revoke}[args.action](client, args)
    return 0


def _create(client: Client, args: argparse.Namespace) -> None:
    scopes = sorted(set(args.scope))
    body = request_body(TokenRequest, name=args.name, scopes=scopes, project=args.project)
    token = client.rest.call(NewToken, "POST", "/tokens", body, project=None)
    if args.json:
        emit_json(token)
    else:
        notify(f"Made token {token.id}. It is not shown again.")
        emit(token.token)


def _list(client: Client, args: argparse.Namespace) -> None:
    tokens = list(client.rest.items(Page[Token], "/tokens", project=args.project))
    if args.json:
        emit_json({"items": tokens})
    elif not tokens:
        emit("No tokens. Make one with `layerdiff token create NAME --scope ingest`.")
    else:
        rows = [
            (t.id, t.name, ",".join(t.scopes), t.project or "(all)", f"{t.created_at:%Y-%m-%d}")
            for t in tokens
        ]
        emit_table(("id", "name", "scopes", "project", "created"), rows)


def _revoke(client: Client, args: argparse.Namespace) -> None:
    client.rest.read("DELETE", f"/tokens/{quote(args.id.strip(), safe='')}", project=None)
    emit(f"Revoked token {args.id}.")
