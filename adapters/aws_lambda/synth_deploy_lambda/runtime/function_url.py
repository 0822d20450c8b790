"""Serves the gateway to a Function URL's events."""

import base64
from typing import Any

from mangum import Mangum

from synth_deploy.runtime.deployment import REVISION_HEADER, Revision
from synth_deploy.runtime.gateway.app import Gateway
from synth_deploy.sessions.entry_points import GatewayWithSessions
from synth_deploy_lambda.runtime import config
from synth_deploy_lambda.runtime.backend import LambdaBackend, LambdaRunnerQueue
from synth_deploy_lambda.runtime.clients import process_loop, quiet_libraries

_S3_HEADERS = {"content-type": "ContentType", "content-encoding": "ContentEncoding"}


class GatewayHandler:
    """The gateway function's handler. `only` is the one revision of a stack that we do not manage."""

    def __init__(self, only: Revision | None = None) -> None:
        quiet_libraries()
        process_loop()
        backend = LambdaBackend(only)
        self._table = backend.rollouts
        # A stack that is somebody else's has no documents, and so no sessions.
        self._gateway = (
            Gateway(backend)
            if only
            else GatewayWithSessions(backend, lambda: LambdaRunnerQueue(backend.client))
        )
        # No type counts as text: base64 adds a known third, where escaping can double a body.
        self._mangum = Mangum(self._serve, lifespan="off", text_mime_types=["\0"])

    def __call__(self, event: dict[str, Any], context: Any) -> dict[str, Any]:
        # Only `rawPath` is as the client sent it, with its escapes and trailing slash.
        event["requestContext"]["http"]["path"] = event["rawPath"]
        reply = self._mangum(event, context)
        return reply if len(reply["body"]) * 3 // 4 <= config.INLINE_BYTES + 2 else self._redirect(reply)

    async def _serve(self, scope: Any, receive: Any, send: Any) -> None:
        """The ASGI app for Mangum, which leaves the raw path out of its scope."""
        await self._gateway(scope | {"raw_path": scope["aws.event"]["rawPath"].encode()}, receive, send)

    def _redirect(self, reply: dict[str, Any]) -> dict[str, Any]:
        """Replace a reply that is too large for Lambda with a link to its body in S3."""
        headers = {
            _S3_HEADERS[name]: value for name, value in reply["headers"].items() if name in _S3_HEADERS
        }
        link = self._table.publish(base64.b64decode(reply["body"]), **headers)
        # A client that followed a redirect would read an error as a 200.
        status = 303 if reply["statusCode"] < 300 else reply["statusCode"]
        revision = {name: value for name, value in reply["headers"].items() if name == REVISION_HEADER}
        return {"statusCode": status, "headers": revision | {"location": link}, "body": ""}
