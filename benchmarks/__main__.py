"""Measures the package against its yardsticks. Those that need a GPU are skipped without one."""

import argparse
from functools import partial

import torch

from benchmarks import (
    fingerprint,
    gpu_time,
    host_time,
    kernels,
    large_data,
    long_runs,
    loops,
    metrics,
    shared_card,
    steps,
    summation,
    transformers_host,
    user_state,
    zoo_steps,
)
from benchmarks.fitting import quieten
from benchmarks.golden import verdicts

ON_CPU = {
    "cpu-steps": steps.on_cpu,
    "loop": loops.against_the_callback,
    "attach": transformers_host.against_the_callback,
    "cpu-fingerprint": fingerprint.on_host,
    "cpu-metrics": partial(metrics.measure, "cpu"),
    "large-data": large_data.large_data,
    "user-state": user_state.measure,
    "ledger": long_runs.ledger,
    "long-epoch": long_runs.long_epoch,
    "ddp": summation.on_three_ranks,
    "golden": verdicts.measure,
    "golden-factors": verdicts.for_choosing,
}
ON_GPU = {
    "gpu-steps": zoo_steps.measure,
    "gpu-control": zoo_steps.control,
    "gpu-floor": zoo_steps.floor,
    "gpu-host-time": host_time.measure,
    "gpu-host-profile": host_time.profile,
    "gpu-compiled": steps.compiled,
    "gpu-ranks": shared_card.measure,
    "gpu-overlap": summation.overlap_on_nccl,
    "gpu-fingerprint": fingerprint.on_gpu,
    "gpu-metrics": partial(metrics.measure, "cuda"),
    **{group.__name__: partial(kernels.measure, group) for group in kernels.GROUPS},
    "architectures": gpu_time.of_architectures,
    "gpu-busy": gpu_time.measure,
}


def main() -> None:
    known = ON_CPU | ON_GPU
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    parser.add_argument("names", nargs="*", metavar="name", help=f"any of {', '.join(known)}; by default all")
    chosen = parser.parse_args().names or list(known)
    if unknown := [name for name in chosen if name not in known]:
        parser.error(f"there is no benchmark {unknown[0]}. Choose from {', '.join(known)}.")
    quieten()
    torch.manual_seed(0)
    gpu = torch.cuda.get_device_name() if torch.cuda.is_available() else None
    cpu = torch.cpu.get_capabilities().get("cpu_name")
    print(f"PyTorch {torch.__version__} on {cpu} with {torch.get_num_threads()} threads, and {gpu or 'no GPU'}")
    for name in chosen:
        try:
            if gpu or name in ON_CPU:
                known[name]()
            else:
                print(f"Skipped {name}: it needs a CUDA device.")
        except ModuleNotFoundError as error:
            print(f"Skipped {name}: install {error.name} to run it.")


if __name__ == "__main__":
    main()
