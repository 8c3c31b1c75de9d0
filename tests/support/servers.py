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
_TURN = "<|im_start|>{{ m.role }}\n{% if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}"
_TURN += "{{ m.content }}"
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
_FIRST_SCRIPT = 2**64


def writes(text):
    """A seed that makes the model write this text and end its turn, wherever a grammar lets it."""
    return int.from_bytes(b"\x01" * 9 + text.encode())


def heed_ctrl_c():
    """For a child process. A shell has jobs in the background ignore the signal, and children inherit that."""
    signal.signal(signal.SIGINT, signal.SIG_DFL)


class Server:
    def __init__(self, process, url):
        self.process, self.url = process, url

    def call(self, path, body=None, headers=()):
        """The status, the headers, and the body as JSON or text."""
        data = body if isinstance(body, bytes | None) else json.dumps(body).encode()
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        try:
            response = opener.open(urllib.request.Request(self.url + path, data, dict(headers)), timeout=60)
        except urllib.error.HTTPError as error:
            response = error
        with response:
            text = response.read().decode()
        return response.status, response.headers, json.loads(text) if text.startswith("{") else text

    def metrics(self):
        pairs = re.findall(r"^(?:braid:|process_)(\w+)(?:\{.*\})? (\S+)$", self.call("/metrics")[2], re.MULTILINE)
        return {name: float(value) for name, value in pairs}

    def wait_for(self, **expected):
        deadline = time.monotonic() + 30
        while not expected.items() <= (found := self.metrics()).items():
            assert time.monotonic() < deadline, found
            time.sleep(0.01)

    def wait_until_idle(self):
        self.wait_for(num_requests_running=0, num_requests_waiting=0, kv_cache_usage_perc=0)


@contextmanager
def serving(model, *flags):
    command = [
        sys.executable,
        __file__,
        "serve",
        str(model),
        "--port",
        "0",
        "--served-model-name",
        "tiny",
        *map(str, flags),
    ]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        log = []
        try:
            while not (log and (match := re.search(r"http://\S+", log[-1]))):
                log.append(process.stderr.readline())
                assert log[-1], "".join(log)
            reader = threading.Thread(target=lambda: log.extend(process.stderr))
            reader.start()
            yield Server(process, match[0])
        finally:
            process.terminate()
        reader.join(30)
        assert process.wait(30) == 0 and "Traceback" not in "".join(log), (process.returncode, log)


def _main():
    from braid.cli import main
    from braid.engine import Engine, Sequence
    from braid.server import wire

    printable = [*range(33, 127), *range(161, 173), *range(174, 256)]
    ids = {byte: id for id, byte in enumerate(printable + sorted(set(range(256)) - set(printable)))}
    draw, step = Sequence.draw, Engine.step

    def scripted_draw(self, position, drafts):
        result, seed = draw(self, position, drafts), self.params.seed or 0
        if seed < _FIRST_SCRIPT or position + 1 < self.num_prompt_tokens:
            return result
        script = [ids[byte] for byte in seed.to_bytes(-(-seed.bit_length() // 8))[9:]] + [258]
        return result._replace(biases=[(script[min(position + 1 - self.num_prompt_tokens, len(script) - 1)], 1e4)])

    def slow_step(self):
        """A request with a presence penalty of 2 takes its time, so that a test can watch it run."""
        time.sleep(0.02 * any(each.params.presence_penalty == 2 for each in self.scheduler.running))
        return step(self)

    wire._PING_SECONDS = 0.2
    Sequence.draw, Engine.step = scripted_draw, slow_step
    return main()


if __name__ == "__main__":
    sys.exit(_main())
