"""Talk to a model, or get one answer."""

import argparse
import io
import sys
import time
from contextlib import closing, suppress
from dataclasses import replace

from braid.cli.flags import add_engine_flags, add_sampling_flags, engine_options, sampling_options
from braid.config.sampling_params import SamplingParams
from braid.errors import BraidError
from braid.frontend.llm import LLM


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("-p", "--prompt", help="answer this and exit")
    parser.add_argument("--system", help="the system message")
    add_sampling_flags(parser, "the rest of the context")
    add_engine_flags(parser)


def run(parsed: argparse.Namespace) -> None:
    given = sampling_options(parsed)
    given.setdefault("max_tokens", None)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    with LLM(parsed.model, **engine_options(parsed)) as llm:
        params = replace(llm.get_default_sampling_params(), **given)
        opening = [] if parsed.system is None else [{"role": "system", "content": parsed.system}]
        if parsed.prompt is None:
            _converse(llm, opening, params)
        else:
            _answer(llm, [*opening, {"role": "user", "content": parsed.prompt}], params)


def _converse(llm: LLM, opening: list[dict[str, str]], params: SamplingParams) -> None:
    interactive = sys.stdin.isatty()
    if interactive:
        with suppress(ImportError):
            import readline  # noqa: F401  (gives input() line editing and history)
        print("/clear starts over, Ctrl-C stops an answer, /exit or Ctrl-D leaves.", file=sys.stderr)
    messages = opening
    while True:
        try:
            line = input("> " if interactive else "")
        except EOFError:
            return
        if line.strip() == "/exit":
            return
        if line.strip() == "/clear":
            messages = opening
        elif line.strip():
            asked = [*messages, {"role": "user", "content": line}]
            try:
                messages = [*asked, {"role": "assistant", "content": _answer(llm, asked, params)}]
            except (BraidError, KeyboardInterrupt) as error:
                if not interactive:
                    raise
                print(f"\n[{str(error) or 'stopped'}; this turn is left out]", file=sys.stderr)


def _answer(llm: LLM, messages: list[dict[str, str]], params: SamplingParams) -> str:
    pieces, times, counts = [], [time.perf_counter()], []
    with closing(llm.stream_chat(messages, params)) as stream:
        for output in stream:
            (choice,) = output.outputs
            print(choice.text, end="", flush=True)
            pieces.append(choice.text)
            times.append(time.perf_counter())
            counts.append(len(choice.token_ids))
    print(flush=True)
    num_prompt, num_cached = len(output.prompt_token_ids), output.num_cached_tokens
    speed = (num_prompt - num_cached) / (times[1] - times[0])
    report = f"prompt: {num_prompt} tokens ({num_cached} cached), {speed:.1f} tokens/s"
    report += f" | answer: {sum(counts)} tokens"
    if len(counts) > 1:
        report += f", {sum(counts[1:]) / (times[-1] - times[1]):.1f} tokens/s"
        if any(metric.name.endswith("num_drafts") and metric.value for metric in llm.get_metrics()):
            report += f", {sum(counts[1:]) / len(counts[1:]):.2f} tokens a step"
    print(f"[{report}{', cut off at the length limit' * (choice.finish_reason == 'length')}]", file=sys.stderr)
    return "".join(pieces)
