"""How the views read their queries and write their answers."""

from typing import Annotated

from fastapi import Query, Response
from pydantic_core import to_json

from layerdiff_server.dashboard.grid.query import CellQuery, GridQuery

Grid = Annotated[GridQuery, Query()]
Bin = Annotated[CellQuery, Query()]


def answer(content: object) -> Response:
    """Strict JSON from dataclasses and models: NaN and Inf become null."""
    return Response(
        to_json(content, inf_nan_mode="null"),
        media_type="application/json",
        headers={"Cache-Control": "no-store"},
    )
