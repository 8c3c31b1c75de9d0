"""Which layouts a model can take."""

from braid.checkpoint import Checkpoint
from braid.config.options import MAX_RANKS, Options
from braid.errors import BraidError
from braid.layers.decoder import Decoder, layer_numbers
from braid.models import build_model
from braid.models.heads.loading import add_draft_head
from braid.ops.sharding import LayoutError, RankLayout


def layout_of(options: Options) -> RankLayout:
    """The first rank's."""
    return RankLayout(
        tensor_size=options.tensor_parallel_size,
        pipeline_size=options.pipeline_parallel_size,
        data_size=options.data_parallel_size,
        whole_experts=options.enable_expert_parallel and options.tensor_parallel_size * options.data_parallel_size > 1,
        num_redundant_experts=options.eplb.num_redundant_experts,
    )


def check_layout(model: Decoder, options: Options) -> None:
    """What building the model has not checked."""
    if options.enable_expert_parallel and not model.mixtures:
        raise LayoutError("enable_expert_parallel needs a model with experts")
    num_ranks, num_redundant = (
        options.tensor_parallel_size * options.data_parallel_size,
        options.eplb.num_redundant_experts,
    )
    for mixture in model.mixtures.values() if options.enable_eplb else ():
        if (mixture.count + num_redundant) % num_ranks:
            fitting = range(-mixture.count % num_ranks, 3 * num_ranks, num_ranks)
            raise BraidError(
                f"{mixture.count} experts and {num_redundant} redundant ones cannot be divided among {num_ranks} "
                f"ranks; num_redundant_experts can be {', '.join(map(str, fitting))}, ..."
            )


def refuse(error: LayoutError, checkpoint: Checkpoint, options: Options) -> BraidError:
    """The error, with the layouts that would work."""
    checkpoint, counts = checkpoint.quantized(options.quantization), list[int]()

    def fits(tensor_size: int) -> bool:
        layout = RankLayout(tensor_size=tensor_size)
        try:
            model = build_model(checkpoint, layout)
            add_draft_head(model, checkpoint, options.speculation, layout)
        except LayoutError:
            return False
        counts.extend(mixture.count for mixture in model.mixtures.values())
        return True

    num_heads = checkpoint.config.integer("num_attention_heads")
    sizes = [size for size in range(1, MAX_RANKS + 1) if num_heads % size == 0 and fits(size)]
    choices = [
        f"a tensor_parallel_size of {', '.join(map(str, sizes[:-1]))}{' or ' * (len(sizes) > 1)}{sizes[-1]}",
        f"a pipeline_parallel_size of up to {len(layer_numbers(checkpoint.config))}",
        "any data_parallel_size",
    ]
    if counts:
        choices.append(f"enable_expert_parallel where tensor_parallel_size x data_parallel_size is up to {min(counts)}")
    return BraidError(f"{error}. This model can take {'; '.join(choices)}")
