"""What a layout costs beside one rank with the same cores. The layouts take turns."""

import argparse
import random
from statistics import median

from braid import LLM
from braid.cli.bench.workloads import Workload

LAYOUTS = {
    "One rank": {},
    "TP 2": {"tensor_parallel_size": 2},
    "PP 2": {"pipeline_parallel_size": 2},
    "TP 2 with EP": {"tensor_parallel_size": 2, "enable_expert_parallel": True},
    "DP 2": {"data_parallel_size": 2},
}
WORK = [Workload(prefill=512), Workload(decode=32), Workload(decode=16, num_sequences=16)]

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("model")
parser.add_argument("--rounds", type=int, default=5)
parsed, rng = parser.parse_args(), random.Random(0)
llms = [LLM(parsed.model, max_model_len=1024, enable_prefix_caching=False, **layout) for layout in LAYOUTS.values()]
rounds = [
    [[work.measure(llm, llm._reader.vocab_size, rng)[work] for llm in llms] for work in WORK]
    for _ in range(parsed.rounds)
]
print("| Layout | " + " | ".join(map(str, WORK)) + " |\n|---|" + "---|" * len(WORK))
for number, name in enumerate(LAYOUTS):
    columns = [
        [each[index][number] / (each[index][0] if number else 1) for each in rounds] for index in range(len(WORK))
    ]
    digits = 2 if number else 0
    cells = (f"{median(each):.{digits}f} ({min(each):.{digits}f} to {max(each):.{digits}f})" for each in columns)
    print(f"| {name} | " + " | ".join(cells) + " |")
