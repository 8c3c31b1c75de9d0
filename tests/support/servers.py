"""Real server processes on loopback. Run as a program, this is `braid` with a model that can be told what to write."""

import json
import re
import signal
import subprocess
import sys
import threading
import time
import urllib.error
import urllib.request
from contextlib import contextmanager

# Templates with the traits of Qwen3's and Qwen3.5's. Only the second opens the reasoning itself.
_TURN = (
    "<|im_start|>{{ m.role }}\n"
    "{% if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}{{ m.content }}"
)
_TOOLS = "{% if tools %}<|im_start|>tools\n{{ tools | map(attribute='function.name') | join }}<|im_end|>\n{% endif %}"
JSON_TEMPLATE = (
    _TOOLS + "{% for m in messages %}" + _TURN + "{% for c in m.tool_calls %}<tool_call>{{ c.function | tojson }}"
    "</tool_call>{% endfor %}<|im_end|>\n{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n"
    "{% if enable_thinking is false %}<think></think>{% endif %}{% endif %}"
)
XML_TEMPLATE = (
    _TOOLS
    + "{% for m in messages %}{% if m.role == 'system' and not loop.first %}{{ raise_exception('late') }}{% endif %}"
    + _TURN
    + "{% for c in m.tool_calls %}<tool_call><function={{ c.function.name }}>"
    "{% for key, value in c.function.arguments | items %}<parameter={{ key }}>\n{{ value }}\n</parameter>{% endfor %}"
    "</function></tool_call>{% endfor %}<|im_end|>\n{% endfor %}<|im_start|>assistant\n<think>\n"
)

# A script travels as a request's seed. This prefix makes it larger than any seed of 64 bits.
_SCRIPT_PREFIX = b"\x01" * 9
_FIRST_SCRIPT = 2**64
_END_OF_TURN_ID = 258  # <|im_end|> in the tiny models' vocabulary
_FORCING_BIAS = 1e4

_SLOW_PRESENCE_PENALTY = 2  # a request with this penalty takes its time, so that a test can watch it run
_SLOW_STEP_SECONDS = 0.02
_PATIENCE_SECONDS = 30


def writes(text):
    """Returns a seed that makes the model write this text and end its turn, wherever a grammar lets it."""
    return int.from_bytes(_SCRIPT_PREFIX + text.encode())


def heed_ctrl_c():
    """Lets SIGINT reach a child process. A shell has jobs in the background ignore it, and children inherit that."""
    signal.signal(signal.SIGINT, signal.SIG_DFL)


class Server:
    """A running `braid serve`."""

    def __init__(self, process, url):
        self.process = process
        self.url = url

    def call(self, path, body=None, headers=()):
        """Sends a request, and returns the status, the headers, and the body as JSON or text."""
        data = body if isinstance(body, bytes | None) else json.dumps(body).encode()
        without_proxies = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        try:
            response = without_proxies.open(urllib.request.Request(self.url + path, data, dict(headers)), timeout=60)
        except urllib.error.HTTPError as error:
            response = error
        with response:
            text = response.read().decode()
        answer = json.loads(text) if text.startswith("{") else text
        return response.status, response.headers, answer

    def metrics(self):
        """Returns the metrics, by their names without prefix and labels."""
        _, _, text = self.call("/metrics")
        pairs = re.findall(r"^(?:braid:|process_)(\w+)(?:\{.*\})? (\S+)$", text, re.MULTILINE)
        return {name: float(value) for name, value in pairs}

    def wait_for(self, **expected):
        """Waits until the metrics have these values."""
        deadline = time.monotonic() + _PATIENCE_SECONDS
        while True:
            found = self.metrics()
            if all(found.get(name) == value for name, value in expected.items()):
                return
            assert time.monotonic() < deadline, found
            time.sleep(0.01)

    def wait_until_idle(self):
        self.wait_for(num_requests_running=0, num_requests_waiting=0, kv_cache_usage_perc=0)


@contextmanager
def serving(model, *flags):
    """Serves the model as "tiny" on a free port. Afterwards it checks that the server ended cleanly."""
    arguments = ["serve", model, "--port", 0, "--served-model-name", "tiny", *flags]
    command = [sys.executable, __file__, *map(str, arguments)]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        log = []
        try:
            url = _read_url(process, log)
            reader = threading.Thread(target=lambda: log.extend(process.stderr))
            reader.start()
            yield Server(process, url)
        finally:
            process.terminate()
        reader.join(_PATIENCE_SECONDS)
        assert process.wait(_PATIENCE_SECONDS) == 0, (process.returncode, log)
        assert "Traceback" not in "".join(log), log


def _read_url(process, log):
    """Adds the server's lines to the log until one tells its address, and returns that."""
    while True:
        line = process.stderr.readline()
        assert line, "".join(log)
        log.append(line)
        if match := re.search(r"http://\S+", line):
            return match[0]


def _ids_of_bytes():
    """Returns each byte's token. A byte-level vocabulary lists the printable bytes first."""
    printable = [*range(33, 127), *range(161, 173), *range(174, 256)]
    others = [byte for byte in range(256) if byte not in printable]
    return {byte: id for id, byte in enumerate(printable + others)}


def _main():
    """Runs `braid`, with an engine that follows scripts and can be slowed down."""
    from braid.cli import main
    from braid.core.arithmetic import ceil_div
    from braid.engine import Engine, Sequence
    from braid.server import wire

    ids = _ids_of_bytes()
    real_draw = Sequence.draw
    real_step = Engine.step

    def scripted_draw(self, position, drafts):
        draw = real_draw(self, position, drafts)
        seed = self.params.seed or 0
        output_index = position + 1 - self.num_prompt_tokens
        if seed < _FIRST_SCRIPT or output_index < 0:
            return draw
        script = seed.to_bytes(ceil_div(seed.bit_length(), 8))[len(_SCRIPT_PREFIX) :]
        token = ids[script[output_index]] if output_index < len(script) else _END_OF_TURN_ID
        return draw._replace(biases=[(token, _FORCING_BIAS)])

    def slow_step(self):
        is_slow = any(sequence.params.presence_penalty == _SLOW_PRESENCE_PENALTY for sequence in self.scheduler.running)
        time.sleep(_SLOW_STEP_SECONDS if is_slow else 0)
        return real_step(self)

    wire.PING_SECONDS = 0.2
    Sequence.draw = scripted_draw
    Engine.step = slow_step
    return main()


if __name__ == "__main__":
    sys.exit(_main())
