"""Tokens, sessions and retention."""

from fastapi import Request, Response

from layerdiff_core.models.api import NewToken, Page, Pruned, Retention, Token, TokenRequest
from layerdiff_server.api.routing import api_router
from layerdiff_server.api.web import access, login
from layerdiff_server.api.web.dependencies import Admin, Paging, Reader
from layerdiff_server.errors import InvalidError
from layerdiff_server.store.access import tokens
from layerdiff_server.store.retention import retention

router = api_router("administration")


@router.get("/tokens")
def list_tokens(ctx: Admin, page: Paging) -> Page[Token]:
    project = ctx.given_project or ctx.identity.project
    return Page[Token](**page.of(tokens.list_tokens(ctx.store, project)))


@router.post("/tokens", status_code=201)
def create_token(ctx: Admin, body: TokenRequest) -> NewToken:
    """The secret is in this answer and nowhere else."""
    body.project = body.project or ctx.given_project or ctx.identity.project
    access.require_project(ctx.identity, body.project)
    return tokens.create_token(ctx.store, body)


@router.delete("/tokens/{token_id}", status_code=204)
def revoke_token(ctx: Admin, token_id: str) -> None:
    tokens.revoke_token(ctx.store, token_id, ctx.identity.project)


@router.post("/logout", status_code=204)
def log_out(ctx: Reader, request: Request, response: Response) -> None:
    """End the browser's session."""
    login.sign_out(request, response)


@router.post("/prune")
def prune(ctx: Admin, policy: Retention) -> Pruned:
    """Delete old runs, and trim those that go on. A baseline or noise run always stays."""
    if policy.max_age_seconds is None and policy.max_bytes is None:
        raise InvalidError("Give max_age_seconds, max_bytes or both.")
    policy.project = policy.project or ctx.given_project or ctx.identity.project
    access.require_project(ctx.identity, policy.project)
    return retention.prune(ctx.store, policy)
