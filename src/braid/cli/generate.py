"""Answer a JSON Lines file of prompts or chats. Run it again to resume."""

import argparse
import asyncio
import sys
from collections import deque
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import Any

from braid.cli.batch_files import Output, open_output, read_lines
from braid.cli.flags import add_engine_flags, add_sampling_flags, engine_options, sampling_options
from braid.config.options import Options
from braid.errors import BraidError
from braid.frontend.async_llm import AsyncLLM

_STEP_SECONDS = 1.0  # so that Ctrl-C has no long step to wait for
_LEAD = 4  # times max_num_seqs: the lines that may be under way behind one that is slow


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("-i", "--input", type=Path, required=True, metavar="FILE")
    parser.add_argument("-o", "--output", type=Path, required=True, metavar="FILE")
    add_sampling_flags(parser, "16 for a prompt, and the rest of the context for a chat")
    add_engine_flags(parser)
    parser.set_defaults(max_step_seconds=_STEP_SECONDS)


def run(parsed: argparse.Namespace) -> int:
    options, sampling, lines = Options(**engine_options(parsed)), sampling_options(parsed), read_lines(parsed.input)
    if parsed.output.is_file() and parsed.output.samefile(parsed.input):
        raise BraidError("--input and --output are the same file")
    with open_output(parsed.output, lines) as output:
        num_before, num_cut = len(output.done), 0
        for number, message in output.errors.items():
            print(f"{parsed.input}: line {number}: {message}", file=sys.stderr)
        if num_before < len(lines):
            from braid.server.metrics import Metrics  # the other commands start without a web framework
            from braid.server.offline import Offline
            from braid.server.service import Service

            llm = AsyncLLM(parsed.model, **engine_options(parsed))
            offline = Offline(Service(llm, [parsed.model], Metrics(llm.get_metrics, "", "braid"), {}, {}))

            def answer(number: int) -> Awaitable[dict[str, Any]]:
                """A line's seed does not depend on where a run began."""
                seed = {} if options.seed is None else {"seed": options.seed << 32 | number}
                return offline.answer(lines[number], sampling | seed)

            try:
                lead = _LEAD * options.max_num_seqs * options.data_parallel_size
                num_cut = asyncio.run(_answer_all(answer, list(lines), output, lead, parsed.input))
            finally:
                llm.close()
    counts = {"done before": num_before, "cut off at the length limit": num_cut, "failed": len(output.errors)}
    print(
        f"{len(lines)} lines" + "".join(f", {count} {what}" for what, count in counts.items() if count), file=sys.stderr
    )
    return int(bool(output.errors))


async def _answer_all(
    answer: Callable[[int], Awaitable[dict[str, Any]]], numbers: list[int], output: Output, lead: int, source: Path
) -> int:
    """Writes in order. Returns how many answers were cut off."""
    from tqdm import tqdm

    waiting, num_cut = deque(number for number in numbers if number not in output.done), 0
    running: deque[tuple[int, asyncio.Future[dict[str, Any]]]] = deque()
    with tqdm(total=len(numbers), initial=len(output.done), unit="line", disable=None) as bar:
        try:
            while waiting or running:
                while waiting and len(running) < lead:
                    running.append((waiting[0], asyncio.ensure_future(answer(waiting.popleft()))))
                number, task = running.popleft()
                output.write(number, result := await task)
                if result["error"]:
                    bar.write(f"{source}: line {number}: {result['error']['message']}", sys.stderr)
                else:
                    num_cut += any(
                        each["finish_reason"] == "length" for each in result["response"]["body"].get("choices", ())
                    )
                bar.update()
        finally:
            for _, task in running:
                task.cancel()
            await asyncio.gather(*(task for _, task in running), return_exceptions=True)
    return num_cut
