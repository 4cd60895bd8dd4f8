"""How each older version of the keys differs from today's. A run keeps the version that it began with."""

from dataclasses import replace

from lightning_det.data.keying import KeyRules

_VERSION_2 = KeyRules(training_rngs_count_passes=False, streams_can_seed_by_rank=False, remade_rngs_are_keyed=False)
_VERSION_1 = replace(
    _VERSION_2,
    late_rngs_differ_by_loader=False,
    late_sampler_rngs_are_unkeyed=False,
    shared_rng_gives_separate_orders=False,
    val_request_has_own_key=False,
    requests_can_seed_by_rank=False,
)


def rules_of(version: int) -> KeyRules:
    return {1: _VERSION_1, 2: _VERSION_2}.get(version, KeyRules())
