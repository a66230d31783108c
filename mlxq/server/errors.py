"""Failures as OpenAI's error objects. Their text goes in the body, never in a header."""

import json
import logging
from collections.abc import Mapping
from typing import Any

from starlette.responses import Response

from mlxq import errors

_log = logging.getLogger("mlxq")
_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}


class ApiError(Exception):
    def __init__(
        self,
        status: int,
        message: str,
        *,
        param: str | None = None,
        code: str | None = None,
        headers: Mapping[str, str] | None = None,
    ) -> None:
        super().__init__(message)
        self.status, self.param, self.code, self.headers = status, param, code, headers

    @property
    def body(self) -> dict[str, Any]:
        kind = "server_error" if self.status >= 500 else "invalid_request_error"
        return {
            "error": {
                "message": str(self),
                "type": _TYPES.get(self.status, kind),
                "param": self.param,
                "code": self.code,
            }
        }

    def response(self) -> Response:
        return json_response(self.body, self.status, self.headers)


def api_error(error: Exception) -> ApiError:
    if isinstance(error, ApiError):
        return error
    if isinstance(error, errors.ContextError):
        return ApiError(400, str(error), code="context_length_exceeded")
    if isinstance(error, errors.ArgumentError | errors.UnsupportedError):
        return ApiError(400, str(error))
    if isinstance(error, errors.InsufficientMemoryError):
        return ApiError(503, str(error), code="insufficient_memory")
    if isinstance(error, errors.MlxqError):
        return ApiError(500, str(error))
    _log.error("A request failed.", exc_info=error)
    return ApiError(
        500,
        f"{type(error).__name__}: {errors.brief(error)}. This is a bug in mlxq: "
        "please report it, with the traceback in the server's log.",
    )


def encoded(value: Any) -> bytes:
    """ASCII only: some clients split a stream at U+2028, and a name may not be valid Unicode."""
    return json.dumps(value, separators=(",", ":"), allow_nan=False).encode()


def json_response(
    value: Any, status: int = 200, headers: Mapping[str, str] | None = None
) -> Response:
    headers = {"X-Content-Type-Options": "nosniff", **(headers or {})}
    return Response(encoded(value), status, headers, "application/json")
