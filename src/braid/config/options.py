"""The options of an engine. `LLM` takes them as keywords, the command line as flags, and the docs list them."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from typing import Any

from braid.config.eplb import EplbConfig
from braid.config.speculative import SpeculativeConfig
from braid.core import validation as check
from braid.errors import BraidError

MAX_RANKS = 256


def _option(default: Any, kind: type, meaning: str, low: float = 1, high: float = 2**62) -> Any:
    return field(default=default, metadata={"kind": kind, "help": meaning, "range": (low, high)})


@dataclass(kw_only=True)
class Options:
    backend: str = _option("auto", str, "native (CPU), triton (NVIDIA GPU), reference (float32 PyTorch) or a plug-in's")
    device: str = _option("auto", str, "cpu, cuda or cuda:N; by default the CPU, since the GPU backend is experimental")
    num_threads: int | None = _option(
        None, int, "of each rank; by default the physical cores that affinity and quotas leave", high=1024
    )
    max_model_len: int | None = _option(None, int, "tokens of prompt and reply; by default the model's, if it fits", 2)
    max_num_seqs: int = _option(64, int, "sequences that run at once", high=2**16)
    max_num_batched_tokens: int = _option(512, int, "tokens in one step", high=2**20)
    max_step_seconds: float | None = _option(
        None, float, "cuts prefill chunks to this time, or four times it while no reply runs", 0.001, 3600
    )
    enable_prefix_caching: bool = _option(True, bool, "reuse the state of prompts that began the same way")
    kv_cache_memory_bytes: int | None = _option(None, int, "each rank's cache; by default half of the spare memory")
    gpu_memory_utilization: float | None = _option(
        None, float, "instead, the share of free memory for weights and cache; 0.9 on a GPU", 0.01, 1
    )
    kv_cache_dtype: str = _option("auto", str, "of keys and values: auto (16 bits), fp8 or int8")
    quantization: str | None = _option(None, str, "q8_0 or q4_0, to quantize float weights as they load")
    mmap_experts: bool | None = _option(None, bool, "leave experts in their files; by default if memory is short")
    cpu_moe: bool = _option(False, bool, "with a GPU, run the experts on the CPU, from the host's memory")
    enforce_eager: bool = _option(False, bool, "use no CUDA graphs")
    speculative_config: Mapping[str, Any] | None = _option(
        None, Mapping, "method (mtp, eagle3 or ngram), num_speculative_tokens (0: off), model"
    )
    tensor_parallel_size: int = _option(1, int, "ranks that share each layer", high=MAX_RANKS)
    pipeline_parallel_size: int = _option(1, int, "stages that the layers are divided into", high=MAX_RANKS)
    data_parallel_size: int = _option(1, int, "replicas, each with requests of its own", high=MAX_RANKS)
    enable_expert_parallel: bool = _option(False, bool, "deal whole experts out among the ranks of all replicas")
    enable_eplb: bool = _option(False, bool, "copy and move experts while serving, to keep ranks equally busy")
    eplb_config: Mapping[str, Any] | None = _option(None, Mapping, "num_redundant_experts, window_size, step_interval")
    distributed_executor_backend: str = _option("mp", str, "what runs the ranks: mp (local processes) or ray")
    seed: int | None = _option(None, int, "seeds the requests that have no seed of their own", 0, 2**64)
    revision: str | None = _option(None, str, "the branch, tag or commit of a Hub model")
    hf_overrides: Mapping[str, Any] | None = _option(
        None, Mapping, "keys that replace the config's, by transformers' names, also for GGUF"
    )
    tokenizer: str | None = _option(None, str, "a folder, GGUF file or Hub id to take the tokenizer from")
    chat_template: str | None = _option(None, str, "a Jinja template, or a file with one, instead of the model's")
    # So that vLLM's commands work.
    dtype: str = _option("auto", str, "the least precision to compute in; weights always stay as they are stored")
    language_model_only: bool = _option(True, bool, "only the text model ever runs")
    trust_remote_code: bool = _option(False, bool, "has no effect: a checkpoint's code is never run")

    def __post_init__(self) -> None:
        for option in fields(self):
            name, kind, value = option.name, option.metadata["kind"], getattr(self, option.name)
            if value is None:
                value = option.default
            elif kind is int:
                value = check.integer(name, value, *option.metadata["range"])
            elif kind is float:
                value = check.number(name, value, *option.metadata["range"])
            elif kind is bool:
                value = check.flag(name, value)
            elif kind is str and isinstance(value, os.PathLike):
                value = os.fspath(value)
            elif not isinstance(value, kind):
                raise BraidError(f"{name} must be a {kind.__name__.lower()}, not {type(value).__name__}")
            setattr(self, name, value)
        check.choice("dtype", self.dtype, ("auto", "bfloat16", "float16", "half", "float32", "float"))
        if self.dtype in ("float32", "float") and self.backend in ("auto", "native", "triton"):
            raise BraidError("dtype float32 needs the reference backend: the others cache keys in 16 bits")
        if not self.language_model_only:
            raise BraidError("language_model_only cannot be turned off: Braid runs no vision or audio encoder")
        self.kv_cache_dtype = check.choice(
            "kv_cache_dtype", self.kv_cache_dtype.removesuffix("_e4m3"), ("auto", "fp8", "int8")
        )
        if self.quantization is not None:
            name = "a checkpoint's own quantization needs no option; for float weights, quantization"
            self.quantization = check.choice(name, self.quantization.lower(), ("q8_0", "q4_0"))
        self.speculation = SpeculativeConfig.read(self.speculative_config or {})
        self.eplb = EplbConfig.read(self.eplb_config or {})
        self._check_ranks()

    def _check_ranks(self) -> None:
        check.choice("distributed_executor_backend", self.distributed_executor_backend, ("mp", "ray"))
        num_sharing = self.tensor_parallel_size * self.data_parallel_size
        check.integer("the number of ranks", num_sharing * self.pipeline_parallel_size, 1, MAX_RANKS)
        if self.enable_eplb and not (self.enable_expert_parallel and num_sharing > 1):
            raise BraidError(
                "enable_eplb needs enable_expert_parallel, and a tensor_parallel_size or data_parallel_size above 1"
            )
        if self.eplb.num_redundant_experts and not self.enable_eplb:
            raise BraidError("eplb_config's num_redundant_experts needs enable_eplb")

    @classmethod
    def from_keywords(cls, keywords: Mapping[str, Any]) -> "Options":
        names = tuple(option.name for option in fields(cls))
        for name in keywords:
            check.choice("the option", name, names)
        return cls(**keywords)
