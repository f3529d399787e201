"""Writes the smallest request that showed a fault as `curl` lines."""

import json
import shlex
from collections.abc import Iterable

from layerdiff.tools.check.api import Api, Request, Wave
from layerdiff.tools.check.served import Exchange
from layerdiff_core.models.report import Reproduction
from layerdiff_core.render.numbers import counted


def smallest(api: Api, exchanges: Iterable[Exchange]) -> Reproduction | None:
    if (exchange := min(exchanges, key=lambda each: each.cost, default=None)) is None:
        return None
    *earlier, own = exchange.waves
    prompts = sum(len(request.prompts) for request in own)
    words = f"a prompt of {counted(len(exchange.ids), 'token')}"
    words += f", sent with {counted(prompts - 1, 'other')}" * (prompts > 1)
    words += f", after {counted(len(earlier), 'other request')}" * bool(earlier)
    return Reproduction(
        description=f"The smallest request that showed it is {words}.",
        command="\n".join(_line(api, wave) for wave in exchange.waves),
    )


def _line(api: Api, wave: Wave) -> str:
    calls = [_curl(api, request) for request in wave]
    if wave[0].role == "lead":  # the others go out when its first token arrives
        return f"{calls[0]} | {{ read -r _; {' & '.join(calls[1:])}; cat; }}"
    return calls[0] if len(calls) == 1 else " & ".join([*calls, "wait"])


def _curl(api: Api, request: Request) -> str:
    path, body = api.call(request)
    words = ["curl", "-sN", f"{api.address}{path}", "-H", "Content-Type: application/json"]
    # ASCII JSON survives any terminal and clipboard.
    line = shlex.join([*words, "-d", json.dumps(body)])
    line += ' -H "Authorization: Bearer $API_KEY"' * api.has_key
    return line + " | head -n 3" * (request.role == "cancel")
