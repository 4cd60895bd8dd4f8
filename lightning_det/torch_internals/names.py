"""PyTorch's private names that this package uses, and the one message for a release that lacks any of them.

`tests/torch_internals/test_names.py` checks that the source uses no others, and that the installed torch has them all.
"""

import pkgutil
from collections.abc import Iterable

import torch

NEWEST_TESTED = "2.16"

OF_TORCH = (
    "torch._C.DisableTorchFunctionSubclass",
    "torch._C.PyTorchFileReader",
    "torch._C.ScriptFunction",
    "torch._C.ScriptModule",
    "torch._C._DisableAutocast",
    "torch._C._accelerator_setAllocatorSettings",
    "torch._C._are_functorch_transforms_active",
    "torch._C._autograd._get_sequence_nr",
    "torch._C._current_autograd_node",
    "torch._C._dispatch_has_kernel_for_dispatch_key",
    "torch._C._dynamo.guards.TensorGuards",
    "torch._C._get_schema",
    "torch._C._has_storage",
    "torch._C._is_alias_of",
    "torch._C._is_tracing",
    "torch._C._len_torch_dispatch_stack",
    "torch._C._nn.pad",
    "torch._C._nn.upsample_bilinear2d",
    "torch._C._nn.upsample_linear1d",
    "torch._C._nn.upsample_trilinear3d",
    "torch._debug_has_internal_overlap",
    "torch._decomp.decompositions",
    "torch._disable_dynamo",
    "torch._prims_common.suggest_memory_format",
    "torch._subclasses.fake_tensor.FakeTensor",
    "torch._subclasses.functional_tensor.FunctionalTensor",
    "torch.autograd.Variable._execution_engine",
    "torch.cuda.memory._snapshot",
    "torch.serialization._get_layout",
    "torch.serialization._load",
    "torch.serialization._open_zipfile_writer_file",
    "torch.utils._python_dispatch.TorchDispatchMode",
    "torch.utils._python_dispatch._disable_current_modes",
    "torch.utils._python_dispatch.is_traceable_wrapper_subclass",
    "torch.utils._pytree.tree_leaves",
    "torch.utils.data._DatasetKind",
    "torch.utils.data._utils.fetch._MapDatasetFetcher",
    "torch.utils.data._utils.pin_memory.pin_memory",
    "torch.utils.data._utils.signal_handling._set_worker_signal_handlers",
    "torch.utils.data.dataloader._BaseDataLoaderIter",
)

OF_DISTRIBUTED = ()

OF_CUDA = (
    "torch._C._cuda_attach_out_of_memory_observer",
    "torch._C._cuda_getCurrentRawStream",
    "torch._C._cuda_getDevice",
)

# Checked apart, since the compiler takes seconds to import, and reading a ledger does not need it.
OF_COMPILER = (
    "torch._dynamo.config.automatic_dynamic_shapes",
    "torch._dynamo.config.recompile_limit",
    "torch._dynamo.convert_frame.exceeds_recompile_limit",
    "torch._dynamo.exc.RestartAnalysis",
    "torch._dynamo.pgo.FrameStateSizeEntry",
    "torch._dynamo.pgo.auto_dynamic",
    "torch._dynamo.pgo.get_code_state",
    "torch._dynamo.reset_code_caches",
    "torch._dynamo.utils.counters",
    "torch._dynamo.variables.builder.process_automatic_dynamic",
    "torch._guards.CompileContext",
    "torch._inductor.config.force_shape_pad",
)

# Only the tests check the two lists below. These names serve one feature each, and some are slow to import.
OF_FEATURES = (
    "torch.Tensor._indices",
    "torch.Tensor._nnz",
    "torch.Tensor._values",
    "torch.Tensor._version",
    "torch._decomp.decompositions._replication_pad",
    "torch._decomp.decompositions._upsample_linear_vec",
    "torch._prims_common.alert_not_deterministic",
    "torch._utils._rebuild_parameter",
    "torch._utils._rebuild_sparse_tensor",
    "torch._utils._rebuild_tensor_v2",
    "torch._utils._rebuild_tensor_v3",
    "torch.autograd.forward_ad._current_level",
    "torch.autograd.graph._engine_run_backward",
    "torch.distributed.ProcessGroup._get_sequence_number_for_group",
    "torch.distributed.Reducer._autograd_hook",
    "torch.distributed.Reducer._push_all_rebuilt_params",
    "torch.distributed.Reducer._rebuild_buckets",
    "torch.distributed._functional_collectives.AsyncCollectiveTensor",
    "torch.distributed._shard.sharded_tensor.ShardedTensor",
    "torch.distributed.distributed_c10d._get_default_store",
    "torch.distributed.distributed_c10d._world.pg_map",
    "torch.distributed.fsdp.FSDPModule._get_fsdp_state",
    "torch.distributed.tensor._random._rng_tracker",
    "torch.distributed.tensor._random.manual_seed",
    "torch.library.Library._destroy",
    "torch.nn.parallel.DistributedDataParallel._build_params_for_reducer",
    "torch.nn.parallel.DistributedDataParallel._get_ddp_logging_data",
    "torch.utils.data.DataLoader._auto_collation",
    "torch.utils.data.DataLoader._get_iterator",
    "torch.utils.data.DataLoader._index_sampler",
    "torch.utils.data.dataloader._MultiProcessingDataLoaderIter._shutdown_workers",
)

# Attributes that exist only on an instance, by the kind of object.
OF_INSTANCES = {
    "autograd node": ("_sequence_nr",),
    "compiled module": ("_orig_mod",),
    "DataLoader": ("_DataLoader__multiprocessing_context", "_IterableDataset_len_called", "_iterator"),
    "DataLoader's iterator": (
        "_dataset",
        "_index_sampler",
        "_next_data",
        "_num_yielded",
        "_persistent_workers",
        "_sampler_iter",
        "_worker_init_fn",
        "_workers",
    ),
    "DistributedDataParallel": ("_comm_hooks", "_has_rebuilt_buckets"),
    "DTensor": ("_local_tensor",),
    "FSDP1 flat parameter": ("_is_flat_param",),
    "FSDP1 original parameter": ("_fsdp_flattened",),
    "FSDP2 parameter": ("_module_info",),
    "FSDP2 state": ("_fsdp_param_group",),
    "lazy module": ("_initialize_hook", "_load_hook"),
    "Module": (
        "_buffers",
        "_compiled_call_impl",
        "_forward_pre_hooks",
        "_modules",
        "_non_persistent_buffers_set",
        "_parameters",
    ),
    "operator": ("_dispatch_cache", "_schema"),
    "Optimizer": ("_opt_called", "_optimizer_step_post_hooks", "_zero_grad_profile_name"),
    "pruning method": ("_tensor_name",),
    "scheduler": ("_last_lr", "_schedulers"),
}


def require(names: Iterable[str]) -> None:
    if missing := [name for name in names if not _exists(name)]:
        raise RuntimeError(
            f"This lightning-det cannot work with torch {torch.__version__}, which lacks {', '.join(missing)}. "
            f"Upgrade lightning-det, or install a torch from 2.11 to {NEWEST_TESTED}, with which it was tested."
        )


def _exists(name: str) -> bool:
    try:
        pkgutil.resolve_name(name)
    except (ImportError, AttributeError):
        return False
    return True
