"""The names of torchtitan's settings that its readers share."""

REPLICAS, SHARDS = "parallelism.data_parallel_replicate_degree", "parallelism.data_parallel_shard_degree"
PARTS = "parallelism.module_fqns_per_model_part"
LOCAL_BATCH, CONVERTERS = "training.local_batch_size", "model.converters"
LENGTH, AC_OPTION = "training.max_context_length", "activation_checkpoint.selective_ac_option"
ASYNC_TP, MODE = "parallelism.enable_async_tensor_parallel", "activation_checkpoint.mode"
TOKENS = {
    "micro_batch": "training.num_tokens_per_microbatch_per_dp_rank",
    "global_batch": "training.num_tokens_per_train_step",
}
