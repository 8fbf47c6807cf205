"""Sends each request to a prefill engine and then to a decode engine. See docs/handoff.md.

python examples/proxy.py --prefill http://127.0.0.1:8100 --decode http://127.0.0.1:8200
"""

import argparse
from collections.abc import AsyncIterator
from typing import Any

import aiohttp
from aiohttp import web

SESSION = web.AppKey("session", aiohttp.ClientSession)
ENGINES = web.AppKey("engines", argparse.Namespace)

# The convention of vLLM's own proxies.
PREFILL_PARAMS = {
    "do_remote_decode": True,
    "do_remote_prefill": False,
    **dict.fromkeys(("remote_engine_id", "remote_block_ids", "remote_host", "remote_port")),
}
DECODE_ONLY_FIELDS = ("stream", "stream_options", "max_completion_tokens", "min_tokens")


async def prefill(request: web.Request, body: dict[str, Any]) -> object:
    """Returns the decode request's `kv_transfer_params`. Without any, the decoder computes all."""
    body = {name: value for name, value in body.items() if name not in DECODE_ONLY_FIELDS}
    body |= {"max_tokens": 1, "kv_transfer_params": PREFILL_PARAMS}
    try:
        async with post(request, request.app[ENGINES].prefill, body) as reply:
            reply.raise_for_status()
            return (await reply.json()).get("kv_transfer_params")
    except aiohttp.ClientError as error:
        request.app.logger.warning("Prefill failed: %s", error)
        return None


async def complete(request: web.Request) -> web.StreamResponse:
    try:
        body = {**await request.json()}
    except (TypeError, ValueError):
        raise web.HTTPBadRequest(text="The body must be a JSON object.") from None
    body["kv_transfer_params"] = await prefill(request, body)
    try:
        reply = await post(request, request.app[ENGINES].decode, body)
    except aiohttp.ClientError:
        raise web.HTTPBadGateway(text="The decode engine did not answer.") from None
    async with reply:
        response = web.StreamResponse(status=reply.status)
        response.content_type = reply.content_type
        await response.prepare(request)
        async for data in reply.content.iter_any():
            await response.write(data)
    return response


def post(request: web.Request, engine: str, body: dict[str, Any]) -> Any:
    headers = {k: request.headers[k] for k in ("Authorization",) if k in request.headers}
    return request.app[SESSION].post(engine.rstrip("/") + request.path, json=body, headers=headers)


async def open_session(app: web.Application) -> AsyncIterator[None]:
    async with aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(limit=0), timeout=aiohttp.ClientTimeout(sock_connect=5)
    ) as app[SESSION]:
        yield


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--prefill", required=True, metavar="URL")
    parser.add_argument("--decode", required=True, metavar="URL")
    parser.add_argument("--host", default="127.0.0.1")
    parser.add_argument("--port", type=int, default=8000)
    app = web.Application(client_max_size=64 << 20)
    app[ENGINES] = options = parser.parse_args()
    app.cleanup_ctx.append(open_session)
    app.add_routes(web.post(path, complete) for path in ("/v1/completions", "/v1/chat/completions"))
    # A client that hangs up cancels its handler, and that aborts the request in the engine.
    web.run_app(app, host=options.host, port=options.port, handler_cancellation=True)


if __name__ == "__main__":
    main()
