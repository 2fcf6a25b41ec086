"""The rates that the cost model rests on, and the short trials that give their first values."""

import statistics
from dataclasses import dataclass, field

from k3tui.engine.native import out_of_memory
from k3tui.engine.perf import probes
from k3tui.engine.perf.bandwidth import DriveBandwidth, Sources
from k3tui.units import GB, MB

# The shares of a trial's speed that whole sweeps reach.
MEMORY_SHARE = 0.7
ARITHMETIC_SHARE = 0.65
_TRIAL_READERS = 4  # few, since their buffers must fit the smallest budget
_TRIAL_BYTES = 64 * MB


@dataclass
class Rates:
    disk: float  # bytes a second, from all the drives together
    latency: float  # seconds for a small read
    memory: float  # bytes of weights multiplied in a second, for one position
    arithmetic: float  # operations a second, for many positions
    memory_while_reading: float = 0  # slower, since the readers share the cores; 0 if unknown
    expert_disk: float = 0  # bytes a second of the experts that decode uses; 0 if unknown
    attention: float = 0  # operations a second, over a long context; 0 if unknown
    prefetch_accuracy: float = 1  # prefetch's hit rate, as a multiple of K3's
    bandwidth: DriveBandwidth = field(default_factory=DriveBandwidth)


def try_machine(sources: Sources, size: int, kernels: str, threads: int) -> Rates:
    """First rates for a trunk of `size` bytes, from 0.2 s of trials. Sweeps then correct them."""
    size = min(size, _TRIAL_BYTES)
    seconds = 0.03 * size / _TRIAL_BYTES
    speeds, latencies = zip(*map(_try_drive, sources.places(128)), strict=True)
    memory = probes.memory_speed(kernels, threads, size, seconds) or GB
    arithmetic = probes.arithmetic_speed(kernels, threads, seconds / 3) or GB
    return Rates(
        disk=sum(speeds),
        latency=statistics.median(latencies),
        memory=MEMORY_SHARE * memory,
        arithmetic=ARITHMETIC_SHARE * arithmetic,
        bandwidth=sources.bandwidth(speeds),
    )


def _try_drive(places: list[probes.Place]) -> tuple[float, float]:
    """A drive's bytes a second, and its seconds for a small read."""
    try:
        shares = filter(None, (places[n::3] for n in range(3)))
        speed = max(probes.disk_speed(share, 0.05, _TRIAL_READERS) for share in shares)
        return speed or GB, probes.disk_latency(places[:5])
    except OSError:
        return GB, 0  # the first sweep will say what is wrong
    except RuntimeError:
        raise out_of_memory("another thread") from None


def measure_drives(sources: Sources, rates: Rates, seconds: float) -> None:
    """Corrects the rates by a longer trial of each drive, with as many readers as sweeps have."""
    speeds = []
    for places in sources.places(4096):  # widened, since a small read may come from the page cache
        wide = [(path, offset, max(size, probes.SMALL_READ)) for path, offset, size in places]
        speeds.append(probes.disk_speed(wide, seconds))
    rates.disk = sum(speeds)
    rates.bandwidth = sources.bandwidth(speeds)
