"""An in-process server for tests, and frames with more in them than the synthetic ones."""

import httpx
import numpy as np
import safetensors.numpy

from layerdiff_core.events import CheckOutcome, CustomMetric, GradientSummary, TokenTexts
from layerdiff_core.rows import summarize
from layerdiff_server.app import create_app
from layerdiff_server.local import AppTransport
from tests.support.servers import send_frames
from tests.support.synthetic import WIDTH, synthetic_frames

ADMIN_TOKEN = "the-admin-token"


def bearer(token):
    return {"Authorization": f"Bearer {token}"}


class Api(httpx.Client):
    def __init__(self, services, prefix="", token=ADMIN_TOKEN):
        self.services, self.store = services, services.store
        self.app = create_app(services, token, prefix)
        self.transport = AppTransport(self.app, services.close)
        super().__init__(
            transport=self.transport, base_url="http://test", headers=bearer(token), trust_env=False
        )

    def ok(self, method, path, body=None, /, **query):
        """The JSON answer of a route under /api/v1, which must succeed."""
        response = self.request(method, f"/api/v1/{path}", json=body, params=query)
        assert response.is_success, response.text
        return response.json() if response.content else None

    def refused(self, status, method, path, body=None, /, **query):
        response = self.request(method, f"/api/v1/{path}", json=body, params=query)
        assert response.status_code == status, response.text
        return response.json()["detail"]

    def record(self, name, events=(), **how):
        frames = list(synthetic_frames(name, **how))
        frames[-1].events += events
        return send_frames(self, frames)

    def names(self, **query):
        return [run["name"] for run in self.ok("GET", "runs", **query)["items"]]

    def new_token(self, *scopes, project=None):
        return self.ok("POST", "tokens", {"name": "t", "scopes": scopes, "project": project})

    def stranger(self, token=None):
        """Another client of this app, with cookies of its own. It must not be closed."""
        headers = bearer(token) if token else {}
        return httpx.Client(transport=self.transport, base_url="http://test", headers=headers)

    def catch_up(self):
        self.services.catch_up()


def check(module, status="failed", **more):
    return CheckOutcome(check="shadow", module=module, status=status, **more)


def gradient(parameter, step, signs, count, norm=1.0):
    return GradientSummary(
        parameter=parameter, step=step, max=1, min=-1, norm=norm, hash=signs,
        bounds=[0], shares=[0.5, 0.5], signs=signs, sign_count=count,
    )  # fmt: skip


def keep_whole(frame, tensor, values):
    """Make `values` the whole and the summary of one tensor of the frame's pass."""
    item = frame.passes[0]
    item.rows_of(tensor)[0] = summarize(values)
    item.whole = safetensors.numpy.save({str(tensor): values})


def rich_frame(name="rich"):
    """One frame that uses every section of the format."""
    (frame,) = synthetic_frames(name, tags=("nightly",), modules=3, tokens=4)
    keep_whole(frame, 1, np.ones((4, WIDTH), np.float32))
    item = frame.passes[0]
    item.context, item.requests = {"phase": "decode", "layer_id": 3}, ("request-1",)
    item.conditions = np.ones((1, 31), np.float32)
    frame.events += [
        check("layers.1", metrics={"rel_l2": 0.5}),
        CustomMetric(name="entropy", module="layers.0", step=0, value=1.5),
        gradient("w", 0, "8A==", 8),
        TokenTexts(texts={1: "a"}),
    ]
    return frame
