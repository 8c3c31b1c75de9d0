"""Errors in the forms that OpenAI's and Anthropic's clients read."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException
from starlette.responses import JSONResponse

from braid.errors import BraidError, ContextLengthError, EngineError

logger = logging.getLogger("braid")

_TYPES = {
    401: "authentication_error",
    404: "not_found_error",
    413: "request_too_large",
    500: "api_error",
    503: "overloaded_error",
}


@dataclass
class ApiError(Exception):
    status: int
    message: str
    param: str | None = None
    code: str | None = None
    headers: Mapping[str, str] = field(default_factory=dict)

    @classmethod
    def unavailable(cls, message: str) -> "ApiError":
        return cls(503, message, headers={"Retry-After": "1"})

    @classmethod
    def of(cls, error: Exception) -> "ApiError":
        if isinstance(error, ApiError):
            return error
        if isinstance(error, RequestValidationError):
            return _invalid(max(error.errors(), key=lambda each: len(each["loc"])))  # the choice that got furthest
        if isinstance(error, HTTPException):
            return cls(error.status_code, error.detail, headers=error.headers or {})
        if isinstance(error, ContextLengthError):
            return cls(400, str(error), code="context_length_exceeded")
        if isinstance(error, BraidError):
            return cls(400, str(error))
        if isinstance(error, EngineError):
            return cls.unavailable(str(error))
        logger.error("a request failed", exc_info=error)
        return cls(500, "internal error; the server's log has the cause")

    def body(self, path: str) -> dict[str, Any]:
        error = {"type": _TYPES.get(self.status, "invalid_request_error"), "message": self.message}
        if path.startswith("/v1/messages"):
            return {"type": "error", "error": error}
        return {"error": error | {"param": self.param, "code": self.code}}

    def response(self, path: str) -> JSONResponse:
        return JSONResponse(self.body(path), self.status, self.headers)


def _invalid(problem: Mapping[str, Any]) -> ApiError:
    """The location also names the members of unions, which are types and not fields."""
    steps = [
        step
        for step in problem["loc"][1:]
        if isinstance(step, int) or (step.isidentifier() and step.islower() and step not in ("str", "int", "bool"))
    ]
    param = "".join(f"[{step}]" if isinstance(step, int) else f".{step}" for step in steps).lstrip(".")
    return ApiError(400, f"{param or 'the body'}: {problem['msg']}", param or None)
