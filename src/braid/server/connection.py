"""The limits on a connection, which hold before, between and after its requests."""

import asyncio
import logging

from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol, RequestResponseCycle

logger = logging.getLogger("braid")

HEAD_SECONDS = 30  # for a request's line and headers, from their first byte or from the connection's start
IDLE_SECONDS = 75  # from the end of a response to the next request
UNREAD_SECONDS = 300  # for which a client may take nothing of what waits to be sent to it
CHECK_SECONDS = 1
CUT_OFF = "cut_off"  # the key under which a request's ASGI state says why the server closed its connection

_MAX_HEAD_BYTES = 2**16
_MAX_PIPELINED_REQUESTS = 64
_HEAD_TOO_LARGE = b"HTTP/1.1 431 Request Header Fields Too Large\r\ncontent-length: 0\r\nconnection: close\r\n\r\n"


class Connection(HttpToolsProtocol):
    """Uvicorn's HTTP, which by itself waits for ever for a client to send or to read, and takes heads of any size."""

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._exchanges: list[RequestResponseCycle] = []  # whose responses have not ended, oldest first
        self._num_head_bytes = 0  # since the end of a head or the last piece of a body, so trailers count too
        self._is_in_head = True
        self._head_deadline = self.loop.time() + HEAD_SECONDS
        self._num_unsent_bytes = 0
        self._last_read_time = self.loop.time()
        self._timer = self.loop.call_later(CHECK_SECONDS, self._check)

    def connection_lost(self, exc: Exception | None) -> None:
        self._timer.cancel()
        for exchange in self._exchanges:  # uvicorn tells only the last of several pipelined requests
            exchange.disconnected = True
            exchange.message_event.set()
        super().connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        while data and not self.transport.is_closing():
            room = _MAX_HEAD_BYTES - self._num_head_bytes
            if room == 0:
                logger.info("a connection was closed: its headers have more than %s bytes", f"{_MAX_HEAD_BYTES:,}")
                if not self._exchanges:
                    self.transport.write(_HEAD_TOO_LARGE)
                self.transport.close()
                return
            self._num_head_bytes += min(len(data), room)
            super().data_received(data[:room])
            data = data[room:]

    def on_message_begin(self) -> None:
        super().on_message_begin()
        if not self._is_in_head:
            self._is_in_head = True
            self._head_deadline = self.loop.time() + HEAD_SECONDS

    def on_headers_complete(self) -> None:
        if len(self._exchanges) == _MAX_PIPELINED_REQUESTS:
            self._cut_off(f"it sent more than {_MAX_PIPELINED_REQUESTS} requests ahead of their responses")
            raise ConnectionAbortedError  # stops the parser
        super().on_headers_complete()
        self._exchanges.append(self.cycle)
        self._num_head_bytes = 0
        self._is_in_head = False

    def on_body(self, body: bytes) -> None:
        self._num_head_bytes = 0
        super().on_body(body)

    def on_response_complete(self) -> None:
        del self._exchanges[0]
        self._head_deadline = self.loop.time() + IDLE_SECONDS
        super().on_response_complete()

    def send_400_response(self, msg: str) -> None:
        if not self.transport.is_closing():
            super().send_400_response(msg)

    def _check(self) -> None:
        """Closes the connection if the client has neither read nor sent in time, and otherwise looks again later."""
        now = self.loop.time()
        self._timer = self.loop.call_later(CHECK_SECONDS, self._check)
        num_unsent_bytes = self.transport.get_write_buffer_size()
        if num_unsent_bytes == 0 or num_unsent_bytes != self._num_unsent_bytes:
            self._last_read_time = now
        self._num_unsent_bytes = num_unsent_bytes
        if now - self._last_read_time > UNREAD_SECONDS:
            self._cut_off(f"its client read nothing for {UNREAD_SECONDS} seconds")
        elif not self._exchanges and now > self._head_deadline:
            self.transport.close()  # what is unsent still goes out

    def _cut_off(self, reason: str) -> None:
        """Closes the connection at once, and leaves the reason for its requests' lines in the log."""
        for exchange in self._exchanges:
            exchange.scope["state"][CUT_OFF] = f"cut off, since {reason}"
        self.transport.abort()
