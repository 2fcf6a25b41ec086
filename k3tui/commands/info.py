"""`k3tui info`: what a model is, and what each preset would do with it here."""

from argparse import Namespace
from collections import Counter

from k3tui import machine
from k3tui.catalog.demo import ABOUT
from k3tui.catalog.find import DEMO, missing_release
from k3tui.catalog.projection import Projection, ReleaseCheckpoint, check_context
from k3tui.catalog.releases import RELEASES
from k3tui.catalog.speeds import measure_drive, measure_processor
from k3tui.checkpoint.checkpoint import Checkpoint
from k3tui.checkpoint.layout import FP8
from k3tui.checkpoint.network import Attention, DeltaNet, Gqa
from k3tui.commands.shared.console import Console, print_table
from k3tui.commands.shared.opening import open_model
from k3tui.commands.shared.projections import print_projections
from k3tui.files import data_dir
from k3tui.model import CAPS, Model, choose_kernels
from k3tui.units import format_size, format_time, plural

Rows = list[tuple[str, str]]


def main(args: Namespace) -> int:
    name = missing_release(args.model)
    if name:
        _print_release(name, args)
        return 0
    with Console() as console, open_model(args, console) as model:
        console.clear()
        check_context(args.context, model.config)
        print_table(_model_rows(model))
        print()
        print_presets(model, args.context)
    return 0


def _print_release(name: str, args: Namespace) -> None:
    """Describes a release that has not been downloaded, from its published shape."""
    release = RELEASES[name]
    checkpoint = ReleaseCheckpoint(name, args.layers)
    check_context(args.context, checkpoint.config)
    threads = max(args.threads or machine.usable_cores(), 1)
    rates = measure_processor(choose_kernels(None), threads)
    rates.disk = measure_drive(data_dir())
    projection = Projection(checkpoint, rates, packed=False)
    head = 2 * checkpoint.config.vocabulary * checkpoint.config.hidden
    speeds = (
        f"reads {format_size(rates.disk)}/s at {data_dir()}; on {plural(threads, 'thread')}, "
        f"{format_size(rates.memory)}/s of memory and {rates.arithmetic / 1e9:,.0f} GFLOP/s"
    )
    print_table(
        [
            ("Model", f"{name} ({release.repository}), not downloaded"),
            *_architecture_rows(checkpoint),
            ("On disk", format_size(checkpoint.size if args.layers else release.size)),
            *_memory_rows(checkpoint, projection.trunk_bytes - head, head, projection.min_budget()),
            ("This machine", speeds),
        ]
    )
    print()
    print_projections(name, checkpoint, rates, args.memory, args.context)
    print(f"`k3tui doctor {name} DIR...` projects it for other drives, and with mirrors.")


def headline(model: Model) -> str:
    """One line on how a model is being run: its pinned layers, budget, kernels and threads."""
    status = model.engine.status()
    layers = f"{status.plan.pinned_layers} of {plural(model.config.layers, 'layer')}"
    packed = ", packed" if model.packed else ""
    return (
        f"{model.name}: {layers} pinned in {format_size(status.ceiling)}, "
        f"{model.kernels} on {plural(model.threads, 'thread')}{packed}."
    )


def _model_rows(model: Model) -> Rows:
    checkpoint = model.checkpoint
    sizes = model.sizes()
    rows = [("Model", model.name)]
    if model.name == DEMO:
        rows.append(("", ABOUT))
    rows += [
        *_architecture_rows(checkpoint),
        ("On disk", f"{format_size(checkpoint.size)} in {plural(len(checkpoint.paths), 'shard')}"),
        ("Pack", str(model.pack_folder or "none")),
        *_memory_rows(checkpoint, sizes.trunk, sizes.head, sizes.min_budget),
        ("Tokenizer", "found" if model.tokenizer else "none: give token ids with --ids"),
    ]
    images = model.vision.summary()
    if images:
        rows.append(("Images", images))
    rows.append(("Fingerprint", model.fingerprint))
    return rows


def _architecture_rows(checkpoint: Checkpoint) -> Rows:
    config = checkpoint.config
    kinds = Counter(map(_attention_name, config.attention))
    layers = ", ".join(f"{count} {kind}" for kind, count in kinds.items())
    widths = f"hidden {config.hidden:,}, vocabulary {config.vocabulary:,}"
    rows = [("Architecture", f"{config.family}: {config.layers} layers ({layers}), {widths}")]
    if config.indexer:
        positions = plural(config.indexer.picks, "position")
        rows.append(("Attention", f"to {positions} at most, which an indexer picks"))
    if any(tensor.dtype == FP8 for tensor in checkpoint.tensors.values()):
        rows.append(("Trunk", "block FP8"))
    rows.append(("Experts", _describe_experts(checkpoint)))
    return rows


def _attention_name(layer: Attention) -> str:
    if isinstance(layer, DeltaNet):
        return "gated delta net"
    if isinstance(layer, Gqa) and layer.window:
        return f"GQA with a sliding window of {layer.window:,}"
    return type(layer).__name__.upper()


def _memory_rows(checkpoint: Checkpoint, trunk: int, head: int, min_budget: int) -> Rows:
    config = checkpoint.config
    experts = config.moe.chosen * sum(checkpoint.expert_sizes) if config.moe else 0
    parts = f"trunk {format_size(trunk)}, head {format_size(head)}"
    if experts:
        parts += f", experts {format_size(experts)}"
    state = 4 * (config.state_floats + config.vocabulary)
    position = 4 * config.position_floats
    return [
        ("A token reads", f"{format_size(trunk + head + experts)}: {parts}"),
        ("State", f"{format_size(state)}, and {format_size(position)} a position"),
        ("Context", plural(config.context, "token")),
        ("Min budget", format_size(min_budget)),
    ]


def _describe_experts(checkpoint: Checkpoint) -> str:
    moe = checkpoint.config.moe
    counts = sorted(set(checkpoint.expert_counts) - {0})
    if not moe or not counts:
        return "none"
    experts = f"{counts[0]:,}" if len(counts) == 1 else f"{counts[0]:,} to {counts[-1]:,}"
    formats = "/".join(sorted({storage.format for storage in checkpoint.expert_storage if storage}))
    return f"{experts} a layer, {moe.chosen} chosen, {formats.replace(FP8, 'block FP8')}"


def print_presets(model: Model, context: int = 0) -> None:
    """Prints what each preset would pin and cache, and a token's time after `context` others."""
    rows = [
        ("Preset", "Budget", "Pinned layers", "Cached experts", "Read a token", "Predicted", "")
    ]
    for estimate in model.estimate_presets(context):
        plan, prediction = estimate.plan, estimate.prediction
        rows.append(
            (
                estimate.preset,
                format_size(estimate.ceiling),
                f"{plan.pinned_layers} of {model.config.layers} ({format_size(plan.pinned_bytes)})",
                format_size(plan.cache_bytes),
                format_size(prediction.trunk_bytes + prediction.expert_bytes),
                f"{format_time(prediction.seconds)} a token",
                "does not fit here" if estimate.refusal else "",
            )
        )
    print_table(rows)
    if context:
        print(f"\nPredictions are for a reply after {plural(context, 'token')}.")
    if model.small:
        caps = ", ".join(f"{preset} {format_size(cap)}" for preset, cap in CAPS.items())
        print(f"\nThis model is small, so its presets are scaled to it. The defaults are:\n{caps}")
